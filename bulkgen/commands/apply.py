"""`apply`: record an editor's decisions from a sheet, and write the output."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from msgspec import structs

from bulkgen.commands.reviewing.validation_rows import UntestableTextError, ValidationRows
from bulkgen.commands.status import total_rows
from bulkgen.commands.support.files import find_joined_output
from bulkgen.commands.support.rewrite import write_amendment
from bulkgen.commands.support.session import Session, load_last_schema
from bulkgen.config.load import is_job_file
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.storage import get_storage, require_file
from bulkgen.output.review_cells import AnswerCells
from bulkgen.output.review_import import ReviewDecision, ReviewImporter
from bulkgen.output.review_reader import ReturnedSheet, SheetLine, read_sheet
from bulkgen.output.review_selection import find_text_to_review
from bulkgen.output.review_token import ReviewToken
from bulkgen.plan.history import make_verdict
from bulkgen.plan.prepare import load_data_tables, load_job_checks
from bulkgen.records import ALL_ROWS, APPROVED, EDITOR_REJECTED, NOTED, SUPERSEDED, DataTable, Problem, Run, Verdict
from bulkgen.results import DECISION_KINDS, ApplyResult, SheetProblem
from bulkgen.state.amendments import ReviewWriter
from bulkgen.state.counts import count_rows
from bulkgen.state.decide import Content, decide
from bulkgen.state.dedupe import find_rows_with_equal_requests
from bulkgen.state.history import RowHistory, find_review_verdict, list_editor_verdicts, list_superseded_lines
from bulkgen.state.queries import load_current_rows, load_history
from bulkgen.text import format_count
from bulkgen.validation.job_code import load_validators
from bulkgen.validation.pipeline import ValidationResult, ValidatorPipeline
from bulkgen.validation.validators import ValidationInput

SHEET_SUFFIXES = (".xlsx", ".xlsm", ".csv", ".tsv", ".txt")


class FolderPosition(NamedTuple):
    """What is known of a file that is applied along with others, newest first."""

    file_digest: str
    # This gathers the texts that the files have decided on, each with its newest line. A text is known by the hashes of
    # its output, its row and itself.
    decided: dict[tuple[str, str, str], SheetLine]


class RecordedDecisions(NamedTuple):
    """What has become of the lines that a sheet has for one job or step."""

    # This is the number of lines with each of DECISION_KINDS.
    kinds: Counter[str]
    problems: list[SheetProblem]
    # This is the history's entry for the command, if it has changed anything.
    run: Run | None


def validate_apply(file: str) -> None:
    if not file.lower().endswith(SHEET_SUFFIXES):
        raise JobError(
            f"apply reads .xlsx or .csv, and not {file}. If the editor used the review page, have them save a CSV "
            "file with the page's button."
        )


def apply_sheet(session: Session, config: JobConfig, file: str, position: FolderPosition | None = None) -> ApplyResult:
    """Apply a sheet that has passed `validate_apply`. An edited or failed text must pass the job's validators."""
    with get_storage(file).fetch() as path:
        require_file(path, "sheet")
        session.require_output_with_ids()
        sheet = read_sheet(path, AnswerCells(load_last_schema(session.journal)))
    if sheet.is_empty:
        require_nothing_waiting(session, file)
    with session.journal.transaction():
        recorded = record_decisions(session, config, sheet, file, position)
    write_amendment(session, recorded.run, describe_problems(recorded.problems))
    if recorded.run and (joined := find_joined_output(session.files.output)):
        session.context.observer.warn(
            f"{session.files.output} is a step of {joined[0]}. That file and the later steps keep their old texts "
            "until you apply the sheet with that job's file, or run that job."
        )
    return summarize_decisions(session, recorded)


def require_nothing_waiting(session: Session, file: str) -> None:
    """Raise JobError if a file that has no lines should have some."""
    if count_rows(session.journal).statuses["waiting"]:
        raise JobError(
            f"{file} has headings and no lines, although texts await an editor. Ask the editor to send it again."
        )


def record_decisions(
    session: Session, config: JobConfig, sheet: ReturnedSheet, file: str, position: FolderPosition | None
) -> RecordedDecisions:
    """Add a sheet's decisions to the journal, in the caller's transaction. Raise JobError if it cannot be trusted."""
    journal = session.journal
    schema = load_last_schema(journal)
    lines = sheet.lines
    importer = ReviewImporter(journal, AnswerCells(schema), session.files.output)
    if lines and all(line.token and line.token.output_hash != importer.output_hash for line in lines):
        raise JobError(
            f"{file} was made for another output than {session.files.output}. Apply it with the job that it was made "
            "for."
        )
    importer.require_undamaged(sheet, file)

    tables = load_data_tables(config)[0] if config.validation.checks else {}
    checks = load_job_checks(config, tables, session.context.interrupts.raise_if_interrupted)
    with load_validators(config, schema, checks) as validators:
        _require_validators(session, config, validators)
        writer = ReviewWriter(journal, session.context.clock.wall())
        recorder = _DecisionRecorder(session, config, tables, importer, validators, writer)
        kinds, problems = recorder.record_all(lines, position)
        return RecordedDecisions(kinds, problems, writer.finish("apply"))


def describe_problems(problems: list[SheetProblem]) -> str | None:
    return f"{format_count(len(problems), 'line')} could not be applied." if problems else None


def summarize_decisions(session: Session, recorded: RecordedDecisions) -> ApplyResult:
    """Return the result of an `apply` whose output has been written."""
    totals = total_rows(count_rows(session.journal))
    kinds = {kind: recorded.kinds[kind] for kind in DECISION_KINDS}
    return ApplyResult(**totals, **kinds, problems=recorded.problems, steps={})


def _require_validators(session: Session, config: JobConfig, validators: ValidatorPipeline) -> None:
    """Refuse to publish an editor's texts untested. Only a job file can show that checks were dropped on purpose."""
    had_checks = session.journal.state().last_run.rules.check_digest
    if had_checks and not validators.fingerprint and not is_job_file(config.invocation.target):
        raise JobError(
            f"The last run of {session.files.output} had checks, which an editor's texts must pass too. "
            "Name its job file, or give the same checks again."
        )


def _identify_text(token: ReviewToken) -> tuple[str, str, str]:
    return token.output_hash, token.row_hash, token.text_hash


class _DecisionRecorder:
    """Validates the lines of a sheet, and adds their decisions to the journal."""

    def __init__(
        self,
        session: Session,
        config: JobConfig,
        tables: dict[str, DataTable],
        importer: ReviewImporter,
        validators: ValidatorPipeline,
        writer: ReviewWriter,
    ) -> None:
        self._session = session
        self._config = config
        self._tables = tables
        self._journal = session.journal
        self._importer = importer
        self._validators = validators
        self._check_cancelled = session.context.interrupts.raise_if_interrupted
        self._writer = writer
        # If the job has had `dedupe`, these are the rows that have had each request of the sheet's rows, by its hash.
        self._equal_rows: dict[str, list[int]] = {}

    def record_all(
        self, lines: list[SheetLine], position: FolderPosition | None
    ) -> tuple[Counter[str], list[SheetProblem]]:
        """Return the number of lines with each kind of decision, and the lines that could not be accepted."""
        row_numbers = self._importer.find_row_numbers(lines)
        sharing_rows = {}
        if self._journal.state().last_run.shares_requests:
            self._equal_rows = find_rows_with_equal_requests(self._journal, row_numbers.values())
            sharing_rows = self._find_rows_sharing_answers(set(row_numbers.values()))
        affected = {other for number in row_numbers.values() for other in sharing_rows.get(number, [number])}
        histories = load_history(self._journal, list(affected)) if self._validators.needs_row else ()
        ids = {row.scanned.id for row in histories}
        check_inputs = ValidationRows(self._session, self._config, self._tables, self._validators, ids)
        still_published = []
        kinds: Counter[str] = Counter()
        problems = []
        decided = {}
        for line in lines:
            self._check_cancelled()
            number = row_numbers.get(line.token.row_hash) if line.token else None
            rows = list(load_history(self._journal, [number])) if number else []
            decision = self._importer.evaluate(line, rows[0] if rows else None)
            if rows and decision.kind == "outdated" and decision.text:
                # An edit is stored as the validators left it, so that is how a repeated one is recognised.
                corrected = self._validate_text(decision.text, check_inputs.get(rows[0].scanned.id)).text
                decision = ReviewDecision() if self._importer.has_edit(rows[0], corrected) else decision
            if position and rows:
                decision = self._defer_to_newer_files(line, decision, rows[0], position)
            if number and decision.kind in ("approved", "edited", "rejected", "noted"):
                others = [other for other in sharing_rows.get(number, ()) if other != number]
                rows += load_history(self._journal, others)
                decision = self._validate_decision(decision, rows, check_inputs)
                self._record(line, decision, rows)
                if decision.withdraws:
                    self._withdraw_published_texts(line, rows)
                elif decision.kind == "rejected" and decision.problems and self._find_published_text(rows[0].number):
                    still_published.append(rows[0].scanned.id)
            elif rows and decision.kind == "outdated":
                self._record(line, self._importer.evaluate_note(line, rows[0]), rows)
            if rows and line.token and line.token.output_hash == self._importer.output_hash:
                self._supersede(rows[0], line.earlier_saves)
            if line.token and line.has_decision and decision.kind not in ("outdated", "invalid"):
                decided[_identify_text(line.token)] = line
            kinds[decision.kind] += 1
            if decision.reason:
                row_id = rows[0].scanned.id if rows else line.id
                problems.append(SheetProblem(id=row_id, line=line.number, kind=decision.kind, reason=decision.reason))
        if position:
            position.decided.update(decided | position.decided)
        if still_published:
            others_count = len(still_published) - 1
            subject = f"Row {still_published[0]}" + (f", like {others_count:,} more," if others_count else "")
            self._session.context.observer.warn(
                f"{subject} still publishes an earlier text than the rejected one. To take that out too, change the "
                "decision to withdraw and apply the sheet again."
            )
        return kinds, problems

    def _defer_to_newer_files(
        self, line: SheetLine, decision: ReviewDecision, row: RowHistory, position: FolderPosition
    ) -> ReviewDecision:
        """Return the decision, or an outdated one if a newer file has decided on its text, now or in an earlier run."""
        if not line.token or decision.kind not in ("approved", "edited", "rejected"):
            return decision
        line_id = line.token.identify_line(position.file_digest)
        newer = position.decided.get(_identify_text(line.token))
        # The page's saves carry their own order. If neither replaces the other, they are two editors' work, and a bulk
        # approval must not displace a rewrite or a rejection just because it arrived later.
        is_overruled = newer is not None and not (line.saves and newer.saves and line.source != newer.source)
        if not (is_overruled or line_id in list_superseded_lines(row)):
            return decision
        # A file that stays in the folder is applied again after the newer one has been moved.
        self._supersede(row, [line_id])
        return ReviewDecision("outdated", "A newer file has decided on this text.")

    def _supersede(self, row: RowHistory, line_ids: Iterable[str]) -> None:
        """Record that these lines are outdated from now on."""
        new_ids = sorted(set(line_ids) - list_superseded_lines(row))
        if new_ids and (link := next((link for link in row.links if link.texts), None)):
            self._writer.add_verdict(ALL_ROWS, link.request, 0, SUPERSEDED, code=" ".join(new_ids))

    def _find_rows_sharing_answers(self, numbers: set[int]) -> dict[int, list[int]]:
        """For each of these rows, list all the rows that have the same answer, including itself."""

        def identify_text(row: RowHistory) -> Hashable:
            text = find_text_to_review(row, decide(row, self._importer.rules))
            return text.identify(self._journal) if text and text.answer.link.hash in self._equal_rows else None

        texts = {row.number: identify_text(row) for row in load_history(self._journal, list(numbers))}
        rows_by_text: dict[Hashable, list[int]] = {text: [] for text in texts.values() if text}
        for row in load_current_rows(self._journal):
            if (text := identify_text(row)) in rows_by_text:
                rows_by_text[text].append(row.number)
        return {number: rows_by_text[text] for number, text in texts.items() if text}

    def _validate_decision(
        self, decision: ReviewDecision, rows: list[RowHistory], inputs: ValidationRows
    ) -> ReviewDecision:
        """Return the decision, or an invalid one if it would publish a text that fails or cannot be tested."""
        try:
            if decision.kind == "edited":
                return self._validate_edit(decision, rows, inputs)
            if decision.kind == "approved" and decision.problems:
                return self._overrule(decision, rows, inputs)
        except UntestableTextError as error:
            return ReviewDecision("invalid", str(error))
        return decision

    def _validate_text(
        self, text: str, row: bytes | None, earlier_problems: tuple[Problem, ...] = ()
    ) -> ValidationResult:
        given = ValidationInput(row, is_editors_text=True, earlier_problems=earlier_problems)
        return self._validators.validate_blocking(given, text, self._check_cancelled)

    def _overrule(self, decision: ReviewDecision, rows: list[RowHistory], inputs: ValidationRows) -> ReviewDecision:
        """Record that a failed text passes now that it is approved, or return an invalid decision if it does not."""
        answer = decision.answer
        assert answer
        text = self._journal.attempt(answer.summary.attempt).text or ""
        results = [self._validate_text(text, inputs.require(row.scanned.id), decision.problems) for row in rows]
        if problem := next((result.problem for result in results if result.problems), None):
            return ReviewDecision("invalid", f"The text must be edited, not just approved. {problem}")
        for row, copy, result in zip(rows, self._list_copies(answer, rows), results, strict=True):
            attempt = self._journal.attempt(copy.summary.attempt)
            self._writer.record(row.number, copy.link.request, make_verdict(result, attempt, self._writer.run_number))
        return decision

    def _validate_edit(
        self, decision: ReviewDecision, rows: list[RowHistory], inputs: ValidationRows
    ) -> ReviewDecision:
        """Return the decision, or an invalid one if its edited text fails validation for any of the rows."""
        text = decision.text or ""
        for row in rows:
            result = self._validate_text(text, inputs.require(row.scanned.id))
            if result.problem:
                return ReviewDecision("invalid", result.problem)
            decision = decision._replace(text=result.text)
        return decision

    def _find_published_text(self, row_number: int) -> Content | None:
        return decide(next(load_history(self._journal, [row_number])), self._importer.rules).content

    def _withdraw_published_texts(self, line: SheetLine, rows: list[RowHistory]) -> None:
        """Reject what these rows publish, and then each earlier text that would take its place."""
        for row in rows:
            while text := self._find_published_text(row.number):
                self._reject(line, text)

    def _report_displaced_note(self, line: SheetLine, row: RowHistory) -> None:
        """Quote another editor's open note that this line closes, because its page may be older than the note."""
        verdicts = list_editor_verdicts(row)
        if not (line.saves and verdicts):
            return
        last = verdicts[-1]
        if last.kind == NOTED and last.code not in line.saves and last.message and last.message not in line.note:
            self._session.context.observer.alert(
                f"Row {row.scanned.id} had another editor's note. Line {line.number} has closed that note, perhaps "
                f'without its editor having seen it: "{last.message}"'
            )

    def _report_late_note(self, line: SheetLine, row: RowHistory, answer: Content) -> None:
        """Quote a note from the page on a text that is already approved, which the next page does not list."""
        verdict = find_review_verdict(answer.link, answer.summary.attempt)
        if line.saves and line.note and verdict and verdict.kind == APPROVED:
            self._session.context.observer.alert(
                f"Row {row.scanned.id} is already approved, so the next page does not list it. "
                f'Line {line.number} has a note on it: "{line.note}"'
            )

    def _record(self, line: SheetLine, decision: ReviewDecision, rows: list[RowHistory]) -> None:
        if decision.answer or decision.text is not None:
            self._report_displaced_note(line, rows[0])
        if decision.kind == "noted" and decision.answer:
            self._report_late_note(line, rows[0], decision.answer)
        for replaced in decision.replaced:
            self._reject(line, replaced)
        if decision.text is not None:
            self._writer.add_edit(rows, decision.request_hash, decision.text, line.note, line.source)
        elif answer := decision.answer:
            kind = {"approved": APPROVED, "rejected": EDITOR_REJECTED, "noted": NOTED}[decision.kind]
            verdict = Verdict(0, kind, self._writer.run_number, code=line.source, message=line.note)
            copies = self._list_copies(answer, rows)
            targets = [(copy.link.request, copy.summary.attempt) for copy in copies]
            if kind == EDITOR_REJECTED:
                verdict.problems = decision.problems
                targets += self._link_new_requests(rows, copies)
            for request, attempt in dict.fromkeys(targets):
                self._writer.record(ALL_ROWS, request, structs.replace(verdict, attempt=attempt))
            if kind == EDITOR_REJECTED:
                self._reject_other_copies(line, answer)

    def _list_copies(self, answer: Content, rows: list[RowHistory]) -> list[Content]:
        """Return the first row's answer as each of the rows that share its line holds it."""
        return [answer, *(self._importer.find_copy(row, answer) or answer for row in rows[1:])]

    def _link_new_requests(self, rows: list[RowHistory], copies: list[Content]) -> Iterator[tuple[int, int]]:
        """Yield each request that has replaced that of a rejected text, with the text's attempt. It is sent again."""
        attempts = {row.number: copy.summary.attempt for row, copy in zip(rows, copies, strict=True)}
        for request_hash in {row.scanned.hash for row in rows} - {"", copies[0].link.hash}:
            changed_rows = [row for row in rows if row.scanned.hash == request_hash]
            for request, numbers in self._writer.link_rows(changed_rows, request_hash).items():
                yield from ((request, attempts[number]) for number in numbers)

    def _reject(self, line: SheetLine, text: Content) -> None:
        self._add_rejection(line, text)
        self._reject_other_copies(line, text)

    def _reject_other_copies(self, line: SheetLine, text: Content) -> None:
        """Reject a text for every equal row that still holds it. Even a row that has left the input may return."""
        if not text.summary.kind:
            return
        copies = {}
        for row in load_history(self._journal, self._equal_rows.get(text.link.hash, [])):
            copy = self._importer.find_copy(row, text)
            verdict = find_review_verdict(copy.link, copy.summary.attempt) if copy else None
            if copy and not (verdict and verdict.kind == EDITOR_REJECTED):
                copies[copy.summary.attempt] = copy
        for copy in copies.values():
            self._add_rejection(line, copy)

    def _add_rejection(self, line: SheetLine, text: Content) -> None:
        attempt = text.summary.attempt
        self._writer.add_verdict(
            ALL_ROWS, text.link.request, attempt, EDITOR_REJECTED, note=line.note, code=line.source
        )
