"""The one function that decides a row's fate, so that plan, the guard, run and retry cannot disagree."""

from typing import Final, NamedTuple

from msgspec import Struct

from bulkgen.job.settings import Job

# These words are stored, in the journal and in the output's private column.
INVALID: Final = "invalid_input"
DUPLICATE: Final = "duplicate_id"
SKIPPED: Final = "skipped"
DONE: Final = "done"
KEPT: Final = "kept"
FAILED: Final = "failed"
SEND: Final = "send"


class Rules(NamedTuple):
    """What judges answers, besides max_tokens."""

    allow_truncated: bool
    check: str | None
    repairs: int
    turns: int

    @classmethod
    def of(cls, job: Job, check_digest: str | None) -> "Rules":
        return cls(job.allow_truncated, check_digest, job.repairs, job.turns)

    def behind(self, code: str | None, max_tokens: int | None) -> str:
        """The rules that gave a failure. It stands while this text is unchanged."""
        particular = {
            "truncated": f"{self.allow_truncated}",
            "invalid_output": f"{self.check} {self.repairs}",
            "too_many_turns": f"{self.turns}",
        }
        return f"{max_tokens} {particular.get(code or '', '')}"


class Facts(Struct, gc=False):
    """A scanned row and its history. Answers are named by the number of the attempt that brought them."""

    position: int
    id: str
    set_aside: str | None
    max_tokens: int | None
    size: int
    # The row's request as it renders now.
    request: int | None
    state: str | None
    code: str | None
    rules: str | None
    answer: int | None
    only_previewed: int | None
    # The same row as the last run left it.
    fate_before: str | None
    request_before: int | None
    content_before: int | None
    # Whether a kept job would still render the request that `content_before` answers.
    keepable: int | None
    # Whether today's check turns `answer` down.
    rejected: bool = False


def decide(row: Facts, rules: Rules) -> str:
    if row.set_aside:
        return row.set_aside
    if row.answer is not None and not row.rejected:
        return DONE
    if row.keepable and not row.rejected:
        return KEPT
    if row.state == "failed" and row.rules == rules.behind(row.code, row.max_tokens):
        return FAILED
    return SEND


def is_as_before(row: Facts, fate: str) -> bool:
    """Whether the row has the request and the standing that the last run left it with."""
    if row.fate_before is None:
        return row.set_aside is not None
    return row.request == row.request_before and row.fate_before in (fate, SEND if fate == FAILED else fate)


def replaces_an_answer(row: Facts, fate: str) -> bool:
    """Whether the row counts toward max_changed. What an earlier run set out to send has its consent."""
    if row.content_before is None:
        return False
    consented = row.fate_before in (SEND, FAILED) and row.request_before == row.request
    return not consented and (fate == SEND or (fate in (DONE, FAILED) and bool(row.only_previewed)))


class Retry(NamedTuple):
    """The rows that `retry` asks for: all failed ones, unless codes or ids narrow it."""

    codes: frozenset[str] = frozenset()
    ids: frozenset[str] = frozenset()

    def wants(self, row: Facts, fate: str) -> bool:
        if row.set_aside:
            return False
        if row.id in self.ids:
            return True
        failed = fate in (FAILED, SEND) and row.state == "failed"
        return failed and (row.code in self.codes if self.codes or self.ids else True)
