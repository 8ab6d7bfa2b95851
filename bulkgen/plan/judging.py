"""Applies a job's judge to the texts that have passed the validators.

A verdict costs money, so nothing here asks for one. A text gets the outcome of a stored verdict with the same key, or
else it is UNJUDGED, and the scheduler sends the judge's request like any other.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from bulkgen.config.settings import JobConfig
from bulkgen.io.cells import convert_value
from bulkgen.prompts.files import TemplateFiles, select_named_tables
from bulkgen.prompts.request import replace_prompt
from bulkgen.records import (
    INVALID_OUTPUT,
    JUDGE,
    JUDGE_PASSED,
    JUDGE_WAIVED,
    PASSED,
    REJECTED,
    STAYS_PUBLISHED,
    UNJUDGED,
    AttemptSummary,
    DataTable,
    LastRun,
    Problem,
    RequestTemplate,
    Verdict,
    digest,
)
from bulkgen.state.history import VALIDATION_KINDS, RequestLink, RowHistory, has_passed_validators, is_up_to_date
from bulkgen.state.journal import Journal
from bulkgen.state.judgements import FoundJudgement, JudgementStore
from bulkgen.state.staging import StagingTable
from bulkgen.validation.judge import Rubric

CRITERIA_KEY = "[judge] criteria"
NO_REASON = "The text does not meet the criteria."


class PreparedJudge(NamedTuple):
    """A job's judge, with what its criteria are rendered from."""

    criteria: str
    # This is None if each row is judged by its own model.
    model: str | None
    params: Mapping[str, Any]
    # This holds the files and tables that the criteria use, which are kept apart from those of the requests.
    sources: RequestTemplate
    # Whether the criteria use a column, so that rows which share an answer may get different verdicts.
    is_row_specific: bool
    fingerprint: str
    # Whether a text that `on_change = "keep"` has exempted from the judge stays exempt.
    keeps_waivers: bool


def prepare_judge(config: JobConfig, tables: dict[str, DataTable], last_run: LastRun) -> PreparedJudge:
    """Return the judge of a job that has one. Raise JobError if its criteria are not a valid template."""
    from bulkgen.prompts.templates import Template  # Jinja is slow to load.

    judge = config.validation.judge
    assert judge
    sources = RequestTemplate(data=tables)
    files = TemplateFiles(sources, Path(config.files.folder))
    template = Template(CRITERIA_KEY, judge.criteria, convert_value, template_files=files)
    texts = [judge.criteria, *sources.files.values()]
    used_tables = select_named_tables(tables, texts)
    on_change = config.reruns.on_change
    return PreparedJudge(
        judge.criteria,
        config.judge_model,
        judge.params,
        sources,
        is_row_specific=not template.is_constant,
        fingerprint=digest((texts, used_tables, config.judge_model)),
        keeps_waivers=on_change == "keep" or (on_change != "redo" and last_run.has_judge_waivers),
    )


def apply_judgement(passed: Verdict, key: str, judgement: Verdict | None) -> Verdict:
    """Return the verdict on a text that has passed the validators, given the JUDGED verdict with this key, if any."""
    verdict = structs.replace(passed, judge_key=key)
    if judgement is None:
        verdict.kind = UNJUDGED
    elif judgement.code != JUDGE_PASSED:
        problem = Problem(JUDGE, judgement.message or NO_REASON, editor_may_overrule=True)
        verdict.kind = REJECTED
        verdict.code = INVALID_OUTPUT
        verdict.message = problem.describe()
        verdict.problems = (problem,)
    return verdict


class StoredTextJudge:
    """Gives the stored texts of a plan their outcome under today's judge."""

    def __init__(self, judge: PreparedJudge, on_change: str, journal: Journal, staging: StagingTable) -> None:
        self._journal = journal
        self._staging = staging
        self._store = JudgementStore(journal)
        self._keeps_waivers = judge.keeps_waivers
        self._grants_waivers = on_change == "keep"
        self._is_new_judge = judge.fingerprint != journal.state().last_run.rules.judge

    def judge(
        self, row: RowHistory, link: RequestLink, summary: AttemptSummary, passed: Verdict, *, is_published: bool
    ) -> list[Verdict]:
        """Return the verdicts that take the place of `passed`. The last is the text's outcome.

        It may follow the copy of a judge's verdict that was bought for another row or request.
        """
        rubric = self._store.rubric(row.scanned.position)
        if rubric is None and has_passed_validators(link, summary):
            return []  # The row is excluded, so it keeps what it has.
        key, found = self._find_judgement(row, link, passed, rubric) if rubric else ("", None)
        verdict = apply_judgement(passed, key, found.verdict if found else None)
        if verdict.kind != PASSED and self._is_waived(link, summary, is_published=is_published):
            return [structs.replace(passed, code=JUDGE_WAIVED)]
        if verdict.kind == UNJUDGED and is_published:
            verdict.code = STAYS_PUBLISHED
        if found and not found.is_own:
            return [structs.replace(found.verdict, run=passed.run, preview_run=0), verdict]
        return [verdict]

    def _find_judgement(
        self, row: RowHistory, link: RequestLink, passed: Verdict, rubric: Rubric
    ) -> tuple[str, FoundJudgement | None]:
        """Return the key of the text's verdict, and that verdict if it was bought. A stale text may have no key."""
        # The text's own verdicts come first, since its prompt may be lost.
        prefix = rubric.key_prefix
        for verdict in reversed(link.verdicts):
            key = verdict.judge_key
            is_match = verdict.attempt == passed.attempt and verdict.text == passed.text and key.startswith(prefix)
            if is_match and (found := self._store.find(key, row.number, link.request)):
                return key, found
        if not is_up_to_date(row, link):
            return "", None
        attempt = self._journal.attempt(passed.attempt)
        request = replace_prompt(self._staging.request(row.scanned.position), attempt.other_prompt)
        key = rubric.verdict_key(request, passed.text or attempt.text or "")
        return key, self._store.find(key, row.number, link.request)

    def _is_waived(self, link: RequestLink, summary: AttemptSummary, *, is_published: bool) -> bool:
        """Return whether `on_change = "keep"` exempts a text from the judge, in this run or since an earlier one."""
        if not self._keeps_waivers:
            return False
        # A preview may have tried another judge, which must not end an exemption.
        verdicts = (
            verdict
            for verdict in reversed(link.verdicts)
            if verdict.attempt == summary.attempt and verdict.kind in VALIDATION_KINDS and not verdict.preview_run
        )
        last = next(verdicts, None)
        if last and last.code == JUDGE_WAIVED:
            return True
        predates_judge = self._is_new_judge or (last is not None and last.code == STAYS_PUBLISHED)
        return self._grants_waivers and predates_judge and (is_published or link.passes(summary))
