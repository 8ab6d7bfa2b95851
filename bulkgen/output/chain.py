"""Follows a chain of jobs back through their outputs, to find the texts that an earlier job has withdrawn.

A source is a hash that stands for one text of an earlier job's row. An output records the source that each of its texts
was made from. It also lists each row's earlier texts that were only replaced, and not rejected or undone. A text of a
later job may be used while its source is the earlier row's content or one of those texts.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from hashlib import blake2b
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.cancellation import CancelCheck
from bulkgen.errors import JobError
from bulkgen.io.arrow import python_rows
from bulkgen.io.formats import PARQUET, list_input
from bulkgen.io.sources import is_rereadable
from bulkgen.io.storage import get_storage, is_remote
from bulkgen.output.locations import resolve_against_output
from bulkgen.output.parquet import read_joined_manifest, read_manifest, read_tables
from bulkgen.output.withdrawals import has_misread_answers, require_decisions_written
from bulkgen.records import NO_SOURCE, STATE_COLUMN, JoinedManifest, Manifest, RowState, decode_row_state
from bulkgen.state.database import open_temporary
from bulkgen.state.journal import Journal
from bulkgen.state.temp_tables import SourceSet


class ChainedOutput(NamedTuple):
    """The output of one job in a chain. `path` is a local copy of the file that `name` names."""

    name: str
    path: Path
    manifest: Manifest
    # Whether a later job has read its texts through the joined output of its job.
    is_step: bool = False

    @property
    def input_name(self) -> str:
        return resolve_against_output(self.name, self.manifest.input)


class StepWithdrawals:
    """Finds the texts of a step whose source an earlier step has withdrawn, as a kill between two writes leaves them.

    `steps` has the outputs of the earlier steps by name.
    """

    def __init__(self, steps: Mapping[str, ChainedOutput], scratch: Journal) -> None:
        self._steps = steps
        self._scratch = scratch
        self._usable_sources: dict[str, SourceSet] = {}
        # These are the steps that a manifest needs and that may have withdrawn a text since, by its version.
        self._changed_steps: dict[str, list[str]] = {}
        self.versions = [step.manifest.version for step in steps.values()]

    def may_affect(self, manifest: Manifest) -> bool:
        """Return whether a step that this output needs, or one that those need, has been written since."""
        return bool(self._find_changed_steps(manifest))

    def is_withdrawn(self, state: RowState, manifest: Manifest) -> bool:
        """Return whether the text of a row in the output with this manifest was made from a withdrawn one."""
        changed = self._find_changed_steps(manifest)
        if not changed:
            return False
        sources = reversed((state.content_source or state.source).split())
        return any(
            name in changed and source != NO_SOURCE and source not in self._index(name)
            for name, source in zip(reversed(manifest.last_run.needed_steps), sources, strict=False)
        )

    def _find_changed_steps(self, manifest: Manifest) -> list[str]:
        if manifest.version not in self._changed_steps:
            self._changed_steps[manifest.version] = []  # Steps that have been reordered may need each other.
            self._changed_steps[manifest.version] = [
                used.name
                for used in manifest.last_run.earlier_steps
                if used.is_needed
                and (step := self._steps.get(used.name))
                and (used.version != step.manifest.version or self.may_affect(step.manifest))
            ]
        return self._changed_steps[manifest.version]

    def _index(self, name: str) -> SourceSet:
        if name not in self._usable_sources:
            step = self._steps[name]
            # This ends the search if reordered steps need each other.
            self._usable_sources[name] = SourceSet(self._scratch, ())
            for earlier in self._find_changed_steps(step.manifest):
                self._index(earlier)  # A table cannot be created while another is being filled.
            sources = (
                hash_source(row_id if step.manifest.has_ids else "", text_hash)
                for row_id, current_hash, state in _read_texts(step.path)
                if not self.is_withdrawn(state, step.manifest)
                for text_hash in (current_hash, *state.replaced_texts)
            )
            self._usable_sources[name] = SourceSet(self._scratch, sources)
        return self._usable_sources[name]


class Chain:
    """An output, followed by the outputs of the jobs before it, as far back as they can be found.

    `parts` are the outputs behind the folder, the glob or the joined output that the last of those has as its input.
    `withdrawals` has an entry for each of all these outputs that is behind an earlier step, by its version.
    """

    def __init__(
        self,
        outputs: list[ChainedOutput],
        parts: list[ChainedOutput],
        withdrawals: Mapping[str, StepWithdrawals],
        scratch: Journal | None,
    ) -> None:
        self.outputs = outputs
        self._withdrawals = withdrawals
        self._steps = [part for part in parts if part.is_step]
        # This changes whenever one of the outputs does.
        self.versions = [output.manifest.version for output in (*outputs, *parts)]
        self.versions += [version for found in withdrawals.values() for version in found.versions]
        # These are the usable sources in the first output's input. None means that nothing can have been withdrawn.
        self._usable_sources: SourceSet | None = None
        if scratch and parts:
            # The rows of a folder are read as one table, whose ids always count.
            sources = (
                source
                for part in parts
                for source in self._list_usable_sources(part, has_ids=part.manifest.has_ids or not part.is_step)
            )
            self._usable_sources = SourceSet(scratch, sources)
        for earlier, later in pairwise(reversed(outputs)):
            upstream = later.manifest.last_run.upstream
            has_changed = upstream is not None and upstream.version != earlier.manifest.version
            if scratch and (has_changed or self._usable_sources or earlier.manifest.version in withdrawals):
                usable_sources = self._list_usable_sources(earlier, has_ids=earlier.manifest.has_ids)
                self._usable_sources = SourceSet(scratch, usable_sources)

    @property
    def earlier_outputs(self) -> list[ChainedOutput]:
        """The outputs of the jobs and the steps before the first output, of which the earliest comes last."""
        return [*self.outputs[1:], *reversed(self._steps)]

    @property
    def may_have_withdrawn_texts(self) -> bool:
        return self._usable_sources is not None or self.outputs[0].manifest.version in self._withdrawals

    def is_withdrawn(self, state: RowState, output: ChainedOutput | None = None) -> bool:
        """Return whether a row has a text whose source was withdrawn since it was written.

        The row is one of the first output, unless `output` is given.
        """
        manifest = (output or self.outputs[0]).manifest
        if (withdrawals := self._withdrawals.get(manifest.version)) and withdrawals.is_withdrawn(state, manifest):
            return True
        if self._usable_sources is None:
            return False
        sources = (state.content_source or state.source).split()
        # The last sources of a step's row are texts of earlier steps, and not of the job's input.
        step_count = len(manifest.last_run.needed_steps)
        return any(source not in self._usable_sources for source in sources[: len(sources) - step_count])

    def has_withdrawn_text(self) -> bool:
        """Return whether `is_withdrawn` holds for any text of the first output."""
        if not self.may_have_withdrawn_texts:
            return False
        return any(self.is_withdrawn(state) for _, _, state in _read_texts(self.outputs[0].path))

    def _list_usable_sources(self, output: ChainedOutput, *, has_ids: bool) -> Iterator[str]:
        for row_id, current_hash, state in _read_texts(output.path):
            if not self.is_withdrawn(state, output):
                for text_hash in (current_hash, *state.replaced_texts):
                    yield hash_source(row_id if has_ids else "", text_hash)


@contextmanager
def open_chain(output: ChainedOutput, check_cancelled: CancelCheck, later: Collection[str] = ()) -> Iterator[Chain]:
    """Open the chain that ends in this output. Raise JobError if an earlier output cannot be used as it is.

    `later` has the versions of the outputs that have led here, so that jobs which read each other end the search.
    """
    outputs = [output]
    parts: list[ChainedOutput] = []
    seen = [*later, output.manifest.version]
    with ExitStack() as stack:
        while outputs[-1].manifest.last_run.upstream and is_rereadable(name := outputs[-1].input_name):
            path = stack.enter_context(get_storage(name).fetch(check_cancelled))
            manifest = read_manifest(path) if path.is_file() else None
            if manifest is None and (joined := read_joined_manifest(path) if path.is_file() else None):
                parts = list(stack.enter_context(open_step_outputs(name, joined, check_cancelled, seen)).values())
            elif manifest is None:
                parts = find_parts(name, path, check_cancelled, seen)
            if manifest is None or manifest.version in seen:
                break
            seen.append(manifest.version)
            outputs.append(ChainedOutput(name, path, manifest))
            require_usable(outputs[-1])
        withdrawals = {}
        # The reader of a joined output leaves out such texts of its steps by itself.
        for linked in (*outputs[output.is_step :], *parts):
            if found := stack.enter_context(open_step_withdrawals(linked, check_cancelled)):
                withdrawals[linked.manifest.version] = found
        scratch = stack.enter_context(open_temporary()) if outputs[1:] or parts else None
        yield Chain(outputs, parts, withdrawals, scratch)


@contextmanager
def open_step_withdrawals(output: ChainedOutput, check_cancelled: CancelCheck) -> Iterator[StepWithdrawals | None]:
    """Open what the earlier steps may have withdrawn since a step's output was written, or give None if it is current.

    Raise JobError if an earlier step's output lacks a decision.
    """
    needed = set(output.manifest.last_run.needed_steps)
    steps = {}
    with ExitStack() as stack:
        for used in reversed(output.manifest.last_run.earlier_steps):
            if used.name in needed and used.output:
                location = resolve_against_output(output.name, used.output)
                path = stack.enter_context(get_storage(location).fetch(check_cancelled))
                if manifest := read_manifest(path):
                    require_decisions_written(location, manifest)
                    steps[used.name] = ChainedOutput(location, path, manifest, is_step=True)
                    needed.update(manifest.last_run.needed_steps)
        withdrawals = StepWithdrawals(steps, stack.enter_context(open_temporary())) if steps else None
        yield withdrawals if withdrawals and withdrawals.may_affect(output.manifest) else None


def require_withdrawals_written(output: ChainedOutput, check_cancelled: CancelCheck) -> None:
    """Raise JobError if this is a step's output, and has a text whose source an earlier step has withdrawn."""
    with open_step_withdrawals(output, check_cancelled) as withdrawals:
        if withdrawals and any(
            withdrawals.is_withdrawn(state, output.manifest) for *_, state in _read_texts(output.path)
        ):
            raise JobError(
                f"{output.name} holds texts that were made from withdrawn ones, because a run has not reached that "
                "step. Run the job to its end."
            )


def find_parts(name: str, path: Path, check_cancelled: CancelCheck, later: Collection[str] = ()) -> list[ChainedOutput]:
    """Return the files of a folder or a glob if they are all outputs. Raise JobError if an output cannot be used."""
    try:
        listing = list_input(path)
    except JobError:  # An earlier job's input may be gone.
        return []
    parts = []
    for file in listing.files if listing.format is PARQUET else ():
        manifest = read_manifest(file)
        if manifest is None or manifest.version in later:
            continue
        part = ChainedOutput(name if is_remote(name) else str(file), file, manifest)
        _require_usable_part(part, check_cancelled, later)
        parts.append(part)
    return parts if len(parts) == len(listing.files) else []


@contextmanager
def open_step_outputs(
    name: str, joined: JoinedManifest, check_cancelled: CancelCheck, later: Collection[str] = ()
) -> Iterator[dict[str, ChainedOutput]]:
    """Open the outputs of a joined output's steps, by name. Raise JobError if one cannot be used as it is.

    There are none if the file is a copy, which has another name or lacks an output that was joined.
    """
    outputs = {}
    with ExitStack() as stack:
        for step in joined.steps if Path(name).name == joined.name else ():
            location = resolve_against_output(name, step.output)
            path = stack.enter_context(get_storage(location).fetch(check_cancelled))
            manifest = read_manifest(path)
            if manifest and manifest.version not in later:
                outputs[step.name] = ChainedOutput(location, path, manifest, is_step=True)
        if any(step.version and step.name not in outputs for step in joined.steps):
            outputs = {}
        for output in outputs.values():
            _require_usable_part(
                output, check_cancelled, [*later, *(other.manifest.version for other in outputs.values())]
            )
        yield outputs


def require_usable(output: ChainedOutput) -> None:
    """Raise JobError if another job must not use this output before it has been written again."""
    require_decisions_written(output.name, output.manifest)
    if has_misread_answers(output.path, output.manifest):
        raise JobError(
            f"An older bulkgen left reasoning or filtered replies in the content of {output.name}. Run its job first "
            "to correct them."
        )


def _require_usable_part(part: ChainedOutput, check_cancelled: CancelCheck, later: Collection[str]) -> None:
    require_usable(part)
    with open_chain(part, check_cancelled, later) as chain:
        if chain.has_withdrawn_text():
            raise JobError(f"{part.name} holds texts that an earlier job has withdrawn. Run its job first.")


def _read_texts(path: Path) -> Iterator[tuple[str, str, RowState]]:
    """Yield the id, the hash of the text and the state of each row that has a text."""
    for table in read_tables(path, ["id", "content", "tool_calls", STATE_COLUMN]):
        for row_id, content, tool_calls, encoded_state in python_rows(table):
            if content is not None or tool_calls is not None:
                yield row_id, hash_text(content, tool_calls), decode_row_state(encoded_state)


def is_output_table(columns: Collection[str]) -> bool:
    """Return whether a table with these columns holds the rows of an output, in whatever format it comes."""
    has_results = all(name in columns for name in ("status", "content", "stale"))
    return has_results and ("model_requested" in columns or "usage_estimated" in columns)


def is_joined_table(columns: Collection[str]) -> bool:
    """Return whether a table with these columns holds the rows of a joined output, in whatever format it comes."""
    return all(name in columns for name in ("status", "stale", "error_step"))


def hash_text(content: Any, tool_calls: Any) -> str:
    """Hash the values of a row's `content` and `tool_calls`. This is a stored format."""
    return blake2b(f"{content or ''}\0{tool_calls or ''}".encode(errors="replace"), digest_size=6).hexdigest()


def hash_source(row_id: str, text_hash: str) -> str:
    """Return the source for a row's text. The id is "" if it is only a row number. This is a stored format."""
    return blake2b(f"{row_id}\0{text_hash}".encode(errors="replace"), digest_size=6).hexdigest()
