"""Why a run stops early, in words that give the way out."""

from typing import NamedTuple

from bulkgen.facts.batch import SentBatch
from bulkgen.job.settings import Job
from bulkgen.money.budget import Budget
from bulkgen.providers import Profile
from bulkgen.summary import Stop
from bulkgen.text import count_of, dollars, shorten
from bulkgen.wire.reply import Fault


class Obstacle(NamedTuple):
    """What must pass before anything more is sent, and the stop if it outlasts the job's patience."""

    name: str
    stop: Stop


SIGNAL = Stop("signal", "Stopped on request. Run the same command to go on.")
DEADLINE = Stop("deadline", "The deadline came. Run the same command to go on.")
NO_LEASE = Stop("outage", "The output's lease could not be renewed. Check the storage, and run again.")
CANCEL_IS_SLOW = Stop("batch", "A cancelled batch has not ended yet. Run again later, which collects it.")
# These say only that rows are left, so they mean nothing once none is.
ONLY_IF_ROWS_ARE_LEFT = ("deadline", "budget", "quota", "outage")
# These can be the doing of the rows that came first.
MAY_BE_THE_ROWS = ("auth", "credit", "model", "endpoint", "all_failing", "outage")


def for_fault(reason: str, fault: Fault, profile: Profile) -> Stop:
    key = f"Check the key in {profile.key_env}." if profile.key_env else "Name the key's variable with api_key_env."
    advice = {
        "auth": f"The provider refused the key. {key}",
        "credit": "The account is out of credit. Top it up, and run again.",
        "model": "The provider will not serve this model. Check model.",
        "endpoint": "That address does not serve chat completions. Check base_url, which often ends in /v1.",
        "quota": "The provider's quota is used up for now. Run again later.",
        "outage": "The provider is not answering. Check base_url, or run again later.",
    }
    if fault.code == "connection" and reason == "endpoint":
        return Stop(reason, shorten(fault.message, 400))
    return Stop(reason, f"{advice[reason]} ({fault.code}: {shorten(fault.message, 300)})")


def for_open_batches(batches: list[SentBatch]) -> Stop:
    if not batches:
        return Stop("batch", "The provider's queue has no room for a batch yet. Run again later.")
    which = "1 batch is" if len(batches) == 1 else f"{len(batches):,} batches are"
    rows = count_of(sum(batch.requests for batch in batches), "request")
    unsure = " One whose create was not answered cannot be cancelled." if any(each.guesses for each in batches) else ""
    return Stop("batch", f"{which} open, with {rows}.{unsure} Run again later, which collects what has ended.")


def for_unknown_batch(batch: SentBatch, detail: str) -> Stop:
    name = batch.id or f"of {count_of(batch.requests, 'request')}"
    advice = "Run with the address and key that sent it, or give it up with `bulkgen cancel --forget`."
    return Stop(
        "endpoint",
        f"The provider does not know the batch {name}, or no longer has its results. {advice} ({shorten(detail, 200)})",
    )


def for_batch_fault(fault: Fault, profile: Profile) -> Stop:
    """For a call that was refused, or a batch that failed validation."""
    if fault.stop and fault.stop != "endpoint":
        return for_fault(fault.stop, fault, profile)
    return Stop("endpoint", f"The provider refused the batch. ({fault.code}: {shorten(fault.message, 400)})")


def for_all_failing(which: str, fault: Fault) -> Stop:
    advice = f"{which} failed as {fault.code}. Mend the job or the account, and run again."
    return Stop("all_failing", f"{advice} ({shorten(fault.message, 300)})")


def for_too_dear(ids: list[str]) -> Stop:
    rows = f"row {ids[0]} and {len(ids) - 1} more" if len(ids) > 1 else f"row {ids[0]}"
    return Stop("budget", f"The worst case of {rows} is above the whole budget. Raise it, or lower max_tokens.")


def for_budget(job: Job, budget: Budget, now: float) -> Stop:
    if budget.is_blind:
        return Stop("budget", "Replies do not say what they cost, so no budget can be held. Add prices to the job.")
    usd, tokens = budget.spent(now)
    used = [f"{dollars(usd)} of {dollars(job.budget)}"] if job.budget is not None else []
    used += [f"{tokens:,} of {job.token_budget:,} tokens"] if job.token_budget is not None else []
    later = "run again" if job.budget_per == "run" else f"run again next {job.budget_per} (UTC)"
    spent = f"{' and '.join(used)} used this {job.budget_per}"
    return Stop("budget", f"The budget cannot cover the next request: {spent}. Raise it, or {later}.")


def for_fallback(requested: str, served: str | None) -> Stop:
    other = f'"{served}"' if served and served != requested else "another model"
    return Stop("model", f'The provider served {other} in place of "{requested}". Mend model, or set allow_fallback.')


def for_billing_source(wanted: str, found: str) -> Stop:
    return Stop("billing_source", f'Requests are now billed to "{found}", and billing_source allows only "{wanted}".')
