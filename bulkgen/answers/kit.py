"""A job's tools, schema, check and images, loaded together so that a fault in any is found before sending."""

import inspect
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bulkgen.answers.threads import Raised, Threads
from bulkgen.answers.tools import Toolbox
from bulkgen.answers.usercode import Loader, describe, source_digest
from bulkgen.errors import JobError, RunError
from bulkgen.inputs.columns import find_column
from bulkgen.job.settings import Job
from bulkgen.job.values import split_reference
from bulkgen.prompts.images import Images
from bulkgen.providers import Profile
from bulkgen.text import mend
from bulkgen.wire.chat import AnswerFormat

if TYPE_CHECKING:
    from bulkgen.answers.schema import Schema


class Verdict(NamedTuple):
    # The answer as it should be published.
    text: str
    problem: str | None


class Row(dict[str, Any]):
    """The row that a check gets. Like a template, it finds a column whatever its case or spacing."""

    def __missing__(self, name: str) -> Any:
        if (column := find_column(name, self)) is None:
            raise KeyError(name)
        return self[column]

    def get(self, name: str, default: Any = None) -> Any:
        column = find_column(name, self)
        return default if column is None else self[column]


class Kit:
    def __init__(self, job: Job, image_folder: Path | None) -> None:
        loader, self._threads = Loader(), Threads()
        self._job = job
        self.images = Images(image_folder)
        self.toolbox = Toolbox(job.tools, loader, self._threads, job.tool_timeout)
        self.schema: Schema | None = None
        if job.schema:
            from bulkgen.answers import schema

            self.schema = schema.Schema(Path(job.schema))
        self._check = _load_check(job.check, loader) if job.check else None
        self.check_digest = source_digest(job.check) if job.check else None

    def close(self) -> None:
        self._threads.close()

    def answer_format(self, profile: Profile) -> AnswerFormat | None:
        return self.schema.put_to(profile) if self.schema else None

    async def examine(self, row: bytes | None, text: str) -> Verdict:
        """`row` is the pickled input row. Raises RunError if the check does."""
        verdict, checking = self._prepare(row, text)
        try:
            return self._judged(verdict, checking and await self._threads.call(checking, self._job.tool_timeout))
        except TimeoutError:
            raise self._too_slow() from None

    def examine_now(self, row: bytes | None, text: str) -> Verdict:
        verdict, checking = self._prepare(row, text)
        try:
            return self._judged(verdict, checking and self._threads.wait(checking, self._job.tool_timeout))
        except TimeoutError:
            raise self._too_slow() from None

    def _prepare(self, row: bytes | None, text: str) -> tuple[Verdict, Callable[[], Any] | None]:
        answer, problem = text, None
        if self.schema:
            text, answer, problem = self.schema.find(text)
        if problem or not (self._check and row):
            return Verdict(text, problem), None
        return Verdict(text, None), partial(self._check, Row(pickle.loads(row)), answer)

    def _judged(self, verdict: Verdict, said: Any) -> Verdict:
        if said is None:
            return verdict
        file, name = split_reference(self._job.check or "")
        if isinstance(said, Raised):
            raise RunError(
                f"The check failed at {describe(said.error, file)}\nMend it and run again: no answer is lost."
            )
        if not isinstance(said, str):
            raise RunError(f"{name} in {file} returned {said!r:.60}. It must return None, or the problem in words.")
        return Verdict(verdict.text, mend(said) or None)

    def _too_slow(self) -> RunError:
        return RunError(f"{self._job.check} took over {self._job.tool_timeout:g} s. Mend it, or raise tool_timeout.")


def _load_check(reference: str, loader: Loader) -> Callable[..., Any]:
    check = loader.function(reference)
    try:
        inspect.signature(check).bind("row", "answer")
    except TypeError:
        raise JobError(f"{reference} must take two arguments: the row and the answer.") from None
    return check
