"""`status --by`: adds the ledger up by day, month, model or run."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from bulkgen.commands.period import Period
from bulkgen.commands.session import Session
from bulkgen.records import Attempt, Json, UsageTotals
from bulkgen.runtime import Observer
from bulkgen.state.ledger import attempts_of
from bulkgen.text import count_of

KEYS: dict[str, Callable[[Attempt], Any]] = {
    "day": lambda attempt: time.strftime("%Y-%m-%d", time.gmtime(attempt.started_at)),
    "month": lambda attempt: time.strftime("%Y-%m", time.gmtime(attempt.started_at)),
    "model": lambda attempt: attempt.model or attempt.model_requested,
    "run": lambda attempt: attempt.run,
}


def spend_by(session: Session, by: Sequence[str], period: Period, observer: Observer) -> list[Json]:
    """What was taken over from an output has no day or model, and its line has null there."""
    totals: dict[tuple[Any, ...], UsageTotals] = defaultdict(UsageTotals)
    runs = session.journal.runs()
    for run in runs:
        if run.command != "restore":
            for attempt in attempts_of(session.journal, run, live=session.running and run is runs[-1]):
                if period.holds(attempt.started_at):
                    totals[tuple(KEYS[name](attempt) for name in by)].record(attempt)
        elif run.totals and run.totals.requests and any(period):
            lost = count_of(run.totals.requests, "request")
            observer.warn(f"{lost} made with another journal cannot be dated, and are left out.")
        elif run.totals and run.totals.requests:
            key = tuple(run.number if name == "run" else None for name in by)
            totals[key] = totals[key].plus(run.totals)
    in_order = sorted(totals, key=lambda key: [(part is not None, part) for part in key])
    return [dict(zip(by, key, strict=True)) | _figures(totals[key]) for key in in_order]


def _figures(totals: UsageTotals) -> Json:
    return {
        "requests": totals.requests,
        "prompt_tokens": totals.prompt_tokens,
        "completion_tokens": totals.completion_tokens,
        "total_tokens": totals.tokens,
        "cost_usd": totals.rounded_cost,
        "unpriced_requests": totals.unpriced,
    }
