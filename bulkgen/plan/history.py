"""Loads the history of staged rows, and validates their stored answers by the current rules.

Nothing is written to the journal. Each history is built in memory, as it would be once the plan had been committed.
"""

from collections.abc import Callable, Iterator

from msgspec import Struct, structs

from bulkgen.errors import RunError
from bulkgen.plan.prepare import PreparedJob
from bulkgen.prompts.request import replace_prompt
from bulkgen.records import (
    AUTO_APPROVED,
    EDIT,
    ESCALATED,
    GAVE_UP,
    INVALID_OUTPUT,
    JUDGE_WAIVED,
    PASSED,
    REJECTED,
    REVIEW_REQUIRED,
    SCHEMA_RULE,
    UNDONE,
    UNJUDGED,
    Attempt,
    AttemptSummary,
    Conversation,
    Verdict,
)
from bulkgen.state.batches import BatchStore
from bulkgen.state.decide import candidate_texts, decide, find_failed_text
from bulkgen.state.dedupe import SharedRequests
from bulkgen.state.history import (
    RequestLink,
    RowHistory,
    find_review_verdict,
    has_passed_validators,
    is_approved,
    is_editors_text,
    is_held_by_undo,
    is_up_to_date,
    last_withdrawn_attempt,
)
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history
from bulkgen.state.staging import StagedRow, StagingTable
from bulkgen.validation.pipeline import ValidationResult
from bulkgen.validation.validators import ValidationInput

# `when` has a mistake if it cannot be evaluated for this many answers, and can for none.
MAX_WHEN_ERRORS = 20


class LoadedRow(Struct, gc=False):
    """A staged row with its history, both as the last run left it and as this run sees it."""

    staged: StagedRow
    # This is None if the last run's input did not have the row.
    previous: RowHistory | None
    current: RowHistory
    # Verdicts that are not stored yet, each with the number of its request. `current` already includes them.
    new_verdicts: list[tuple[int, Verdict]]
    # The links that the row takes over from its predecessor.
    inherited_links: list[RequestLink]
    # Whether a preview has paid for an attempt at the row's request, and no run has committed a plan with it since.
    was_only_previewed: bool = False
    # Whether `dedupe` makes the row share a request to which it had no link before.
    joins_shared_request: bool = False


class HistoryLoader:
    """Turns staged rows into `LoadedRow`s, which have everything that `decide` needs."""

    def __init__(
        self,
        prepared: PreparedJob,
        journal: Journal,
        staging: StagingTable,
        shared_requests: SharedRequests,
        check_cancelled: Callable[[], None],
    ) -> None:
        self._journal = journal
        self._staging = staging
        self._shared_requests = shared_requests
        self._check_cancelled = check_cancelled
        self._batches = BatchStore(journal)
        self._rules = prepared.rules
        self._dedupe = prepared.config.costs.dedupe
        self._validators = prepared.code.validators
        on_change = prepared.config.reruns.on_change
        self._judge = None
        if prepared.judge:
            from bulkgen.plan.judging import StoredTextJudge  # Most jobs have no judge.

            self._judge = StoredTextJudge(prepared.judge, on_change, journal, staging)
        self._template_name = prepared.request_template.name
        self._compares_pack = bool(prepared.request_template.compared_pack)
        self._run_number = journal.next_run_number()
        self._redoes_undone = prepared.config.reruns.redoes_undone and not prepared.cancel
        self._retry_ids = prepared.retry.ids if prepared.retry else frozenset()
        review = prepared.rules.review
        previous_rules = journal.state().last_run.rules
        previous_review = previous_rules.review
        self._has_same_validators = previous_rules.check_digest == prepared.rules.check_digest
        self._turns_review_on = bool(review) and review != previous_review and previous_review != REVIEW_REQUIRED

    def load(self, chunk: list[StagedRow]) -> Iterator[LoadedRow]:
        """Yield each of the staged rows with its history."""
        numbers = list({number for staged in chunk for number in (staged.row, staged.predecessor) if number})
        stored = {history.number: history for history in load_history(self._journal, numbers)}
        shared_links = self._shared_requests.links_for(staged.scanned.hash for staged in chunk) if self._dedupe else {}
        for staged in chunk:
            row = LoadedRow(staged, None, RowHistory(staged.row, staged.scanned, []), [], [])
            if staged.row or staged.predecessor:
                self._add_stored_history(row, stored.get(staged.row), stored.get(staged.predecessor))
                self._revalidate(row)
                if row.new_verdicts and self._validators.checks:
                    self._reopen_failure(row, self._validators.checks.row_check_names)
            if shared_links and not staged.scanned.exclusion and staged.scanned.hash in shared_links:
                self._join_shared_request(row, shared_links[staged.scanned.hash])
            yield row

    def _add_stored_history(self, row: LoadedRow, stored: RowHistory | None, predecessor: RowHistory | None) -> None:
        """Copy the links of the row's stored history, and of its predecessor's, into its current history."""
        current = row.current
        if stored and stored.scanned.position:
            row.previous = stored
        elif predecessor and predecessor.scanned.position:
            row.previous = predecessor
        stored_links = stored.links if stored else []
        if predecessor:
            stored_hashes = {link.hash for link in stored_links}
            row.inherited_links = [link for link in predecessor.links if link.hash not in stored_hashes]
        wanted_link = None
        for stored_link in (*row.inherited_links, *stored_links):
            if self._compares_pack and stored_link.hash != current.scanned.hash:
                continue  # An editor's text or a kept answer says nothing about a pack size.
            # The link is copied because the previous history must stay as the last run left it.
            link = structs.replace(stored_link, verdicts=list(stored_link.verdicts))
            if link.hash == current.scanned.hash and not current.scanned.exclusion:
                row.was_only_previewed = link.has_pending_preview
                wanted_link = link
            current.links.append(link)
        if wanted_link and not self._stays_undone(row, wanted_link):
            wanted_link.run = self._run_number
            wanted_link.request_template = self._template_name
        current.sort_links()
        if self._turns_review_on and row.previous:
            self._exempt_from_review(row, row.previous.content_attempt)

    def _stays_undone(self, row: LoadedRow, link: RequestLink) -> bool:
        """Return whether an undo has left the row without an answer, and this command does not ask for a new one."""
        if not (link.verdicts and is_held_by_undo(link)) or row.was_only_previewed or self._asks_again(row):
            return False
        row.current.sort_links()
        return decide(row.current, self._rules).is_undone

    def _asks_again(self, row: LoadedRow) -> bool:
        return self._redoes_undone or row.current.scanned.id in self._retry_ids

    def _exempt_from_review(self, row: LoadedRow, attempt_number: int) -> None:
        """Let a text that is already in the output stay there without approval when review is turned on."""
        for link in row.current.links:
            has_attempt = any(summary.attempt == attempt_number for summary in link.attempts)
            if has_attempt and not find_review_verdict(link, attempt_number):
                _add_verdict(row, link, Verdict(attempt_number, AUTO_APPROVED, self._run_number))

    def _join_shared_request(self, row: LoadedRow, shared: RequestLink) -> None:
        """Link the row to the request that equal rows share, if it needs an answer and has no reply of its own."""
        history = row.current
        current_link = history.current_link
        if current_link:
            if current_link.request == shared.request or last_withdrawn_attempt(current_link):
                return
            if any(summary.kind for summary in current_link.attempts):
                return
            if self._batches.find_line(history.number, current_link.request):
                return
        if history.links and not decide(history, self._rules).should_send:
            return
        shared_link = structs.replace(
            shared, run=self._run_number, request_template=self._template_name, verdicts=list(shared.verdicts)
        )
        history.links = [shared_link, *(link for link in history.links if link is not current_link)]
        row.joins_shared_request = True
        if _was_last_undone(shared_link) and not self._asks_again(row):
            # A new answer would reach the undone rows too, so the undo holds for this row as well.
            _add_verdict(row, shared_link, Verdict(0, UNDONE, self._run_number))
        if shared_link.texts:
            self._revalidate(row)

    def _revalidate(self, row: LoadedRow) -> None:
        """Validate the row's stored texts, best first, until one is found that can go into the output.

        A verdict is added only where the outcome, the problems or the corrected text differ from the stored ones.
        """
        history = row.current
        rules = self._rules
        has_passing_draft = False
        for link, summary in candidate_texts(history, rules):
            is_draft = rules.review == REVIEW_REQUIRED and not is_approved(link, summary)
            if is_draft and has_passing_draft:
                continue
            passes = link.passes(summary)
            result = self._validate(history, link, summary) if self._validators.has_validators or not passes else None
            if (self._judge or _has_judge_outcome(link, summary)) and not (result and not result.passes):
                self._apply_judge(row, link, summary, result)
                # A text that the judge may still fail does not settle the row, so the ones behind it are looked at too.
                passes = link.passes(summary) and not (link.awaits_judge(summary) and is_up_to_date(history, link))
            elif result and self._is_new_result(history, link, summary, result):
                passes = result.passes
                _add_verdict(row, link, make_verdict(result, self._journal.attempt(summary.attempt), self._run_number))
            if passes:
                if not is_draft:
                    return
                has_passing_draft = True

    def _reopen_failure(self, row: LoadedRow, row_check_names: set[str]) -> None:
        """Give a failed row new tries if the checks that read its columns now ask something else of its last text.

        The fingerprint of a failure covers only the job's rules, and not what they say for one row.
        """
        old_link = row.previous.current_link if row.previous and row_check_names else None
        if old_link is None:
            return
        decision = decide(row.current, self._rules)
        failure = decision.failure_or_flag
        text = find_failed_text(row.current, decision)
        if not (failure and text) or decision.should_send:
            return
        old = old_link.validation_verdict(text.summary.attempt)
        new = text.link.validation_verdict(text.summary.attempt)
        if old and new and any(_asks_something_else(rule, old, new) for rule in row_check_names):
            message = new.describe_for_user()
            temporary = Verdict(failure.attempt, GAVE_UP, self._run_number, code=failure.code, message=message)
            _add_verdict(row, text.link, temporary)

    def _apply_judge(
        self, row: LoadedRow, link: RequestLink, summary: AttemptSummary, result: ValidationResult | None
    ) -> None:
        """Give a text that the validators do not reject its outcome under today's judge, or under none."""
        history = row.current
        attempt = self._journal.attempt(summary.attempt)
        stored = link.validation_verdict(summary.attempt) or Verdict(summary.attempt, PASSED, 0)
        had_passed = has_passed_validators(link, summary)
        if result and (not had_passed or self._has_new_text(history, link, summary, result)):
            verdicts = [make_verdict(result, attempt, self._run_number)]
        elif had_passed and not (attempt.tool_calls and not summary.needs_verdict):
            verdicts = [Verdict(summary.attempt, PASSED, self._run_number, text=stored.text)]
        else:
            return
        if self._judge and summary.kind != EDIT and not is_editors_text(link, summary):
            is_published = row.previous is not None and row.previous.content_attempt == summary.attempt
            verdicts = self._judge.judge(history, link, summary, verdicts[0], is_published=is_published)
        for verdict in verdicts:
            if not had_passed or verdict != structs.replace(stored, run=verdict.run, preview_run=0):
                _add_verdict(row, link, verdict)

    def _is_new_result(
        self, history: RowHistory, link: RequestLink, summary: AttemptSummary, result: ValidationResult
    ) -> bool:
        """Return whether a text's latest verdict says something other than this result."""
        verdict = link.validation_verdict(summary.attempt)
        is_rejected = verdict.kind == REJECTED if verdict else bool(summary.needs_verdict)
        if is_rejected != bool(result.problems) or link.is_escalated_by_when(summary) != result.escalates:
            return True
        if result.escalates and verdict and verdict.message != result.when_error:
            return True
        if result.problems and (verdict is None or list(verdict.problems) != result.problems):
            return True
        return self._has_new_text(history, link, summary, result)

    def _has_new_text(
        self, history: RowHistory, link: RequestLink, summary: AttemptSummary, result: ValidationResult
    ) -> bool:
        """Return whether the checks or the Pydantic model now make another text of an answer than the stored one."""
        schema = self._validators.schema
        if not (self._validators.model or self._validators.checks):
            return False
        attempt = self._journal.attempt(summary.attempt)
        verdict = link.validation_verdict(summary.attempt)
        stored_text = (verdict and verdict.text) or attempt.text or ""
        if result.text == stored_text:
            return False
        if not schema:
            # The correction of an older text may be the JSON that an earlier schema took out of it.
            return link is history.current_link or result.text != attempt.text
        if self._is_corrected(attempt):
            return False
        if schema.parse_answer(result.text).value == schema.parse_answer(stored_text).value:
            return False
        # A model that adds a random value or the time would otherwise change the text on every run.
        return self._validate(history, link, summary) == result

    def _is_corrected(self, attempt: Attempt) -> bool:
        """Return whether the attempt's own text has already been through the current Pydantic model.

        That is so for an edit, and for a text that was restored from an output. A second pass could change it again.
        """
        return bool(self._validators.model) and not attempt.was_sent and self._has_same_validators

    def _validate(self, history: RowHistory, link: RequestLink, summary: AttemptSummary) -> ValidationResult | None:
        """Validate one stored text. Return None if the current rules cannot be applied to it."""
        attempt = self._journal.attempt(summary.attempt)
        schema = self._validators.schema
        if attempt.tool_calls and not summary.needs_verdict:
            return None
        text = history.corrected_text(summary.attempt) or attempt.text or ""
        if schema and link is not history.current_link and schema.parse_answer(text).problem:
            return None  # The text was written for an earlier schema.
        given = self._load_input(history, link, attempt)
        if is_editors_text(link, summary):
            given = structs.replace(given, is_editors_text=True)
        # The second model would not be asked about a stale or an excluded text, so that keeps what `when` said of it.
        keeps_when = bool(self._validators.when) and (history.scanned.exclusion or not is_up_to_date(history, link))
        if summary.escalated or keeps_when:
            given = structs.replace(given, is_escalated=True)
        if self._validators.needs_row:
            if given.row is None:
                return None
            self._check_cancelled()
        try:
            result = self._validators.validate_blocking(given, attempt.text or "", self._check_cancelled)
        except RunError:
            # A check does not have to handle rows that `where` leaves out, nor a model what it has written.
            if history.scanned.exclusion or self._is_corrected(attempt):
                return None
            raise
        if keeps_when and not result.problems and link.is_escalated_by_when(summary):
            return None
        if result.problems and self._is_corrected(attempt):
            # If the model rejects its own text or changes it again, the later stages have not seen the stored answer.
            return result if result.problems[0].rule != SCHEMA_RULE and result.text == attempt.text else None
        return result

    def _load_input(self, history: RowHistory, link: RequestLink, attempt: Attempt) -> ValidationInput:
        """Return what a stored text was made from, as far as the validators need it and it is still known."""
        position = history.scanned.position
        row = self._staging.pickled_row(position) if self._validators.needs_row else None
        if not self._validators.needs_request:
            return ValidationInput(row)
        # A restored journal has no request bodies, but the scan has rendered the current request again.
        request = self._staging.find_request(position) if link is history.current_link else None
        conversation = attempt.conversation or (Conversation() if attempt.was_sent else None)
        verdict = link.validation_verdict(attempt.number)
        request = request or self._journal.request(link.request)
        request = request and replace_prompt(request, attempt.other_prompt)
        return ValidationInput(row, request, conversation, earlier_problems=verdict.problems if verdict else ())


def make_verdict(result: ValidationResult, attempt: Attempt, run: int, preview_run: int = 0) -> Verdict:
    """Return the verdict that records a validation result. It holds the text only if a validator corrected it."""
    corrected_text = "" if result.text == attempt.text else result.text
    verdict = Verdict(attempt.number, PASSED, run, preview_run, text=corrected_text)
    if result.escalates:
        verdict.kind = ESCALATED
        verdict.message = result.when_error
    elif message := result.problem:
        verdict.kind = REJECTED
        verdict.code = INVALID_OUTPUT
        verdict.message = message
        verdict.problems = tuple(result.problems)
    return verdict


def describe_when_error(row_id: str, verdict: Verdict) -> str:
    """Return the warning for an ESCALATED verdict that has a message."""
    return f"[escalate] when cannot be evaluated for row {row_id}: {verdict.message}. Such rows go to the second model."


def describe_broken_when(count: int, error: str) -> str:
    """Return the message for a `when` that has failed for this many answers, and has worked for none."""
    return (
        f"[escalate] when cannot be evaluated for any of {count} answers, so every row would go to the second model: "
        f"{error}. Fix it, and run again. The first model's answers are kept."
    )


def _asks_something_else(rule: str, old: Verdict, new: Verdict) -> bool:
    """Return whether a check has a new setting for a row, and has found other problems in the same text with it.

    A message alone proves nothing, since a later release may reword it.
    """
    old_problems = [problem for problem in old.problems if problem.rule == rule]
    new_problems = [problem for problem in new.problems if problem.rule == rule]
    if {problem.setting_digest for problem in old_problems} == {problem.setting_digest for problem in new_problems}:
        return False
    return {problem.describe_for_repair() for problem in old_problems} != {
        problem.describe_for_repair() for problem in new_problems
    }


def _has_judge_outcome(link: RequestLink, summary: AttemptSummary) -> bool:
    """Return whether a judge had a part in a text's latest verdict."""
    verdict = link.validation_verdict(summary.attempt) if link.verdicts else None
    return verdict is not None and bool(verdict.judge_key or verdict.kind == UNJUDGED or verdict.code == JUDGE_WAIVED)


def _was_last_undone(shared: RequestLink) -> bool:
    """Return whether the last answer to a shared request was undone."""
    last_answer = next((summary.attempt for summary in reversed(shared.attempts) if summary.kind), 0)
    return any(verdict.kind == UNDONE and verdict.attempt >= last_answer for verdict in shared.verdicts)


def _add_verdict(row: LoadedRow, link: RequestLink, verdict: Verdict) -> None:
    link.verdicts.append(verdict)
    row.new_verdicts.append((link.request, verdict))
