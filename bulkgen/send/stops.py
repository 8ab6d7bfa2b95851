"""Decides when a run stops early, and builds the message that says why and what to do about it.

Commands import this module even when they send nothing, so it must not import aiohttp, which is slow to load.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from bulkgen.config.settings import CostConfig
from bulkgen.errors import RunError, command_name
from bulkgen.providers.errors import TRUNCATED, UNSUPPORTED_OPERATION_CODE
from bulkgen.providers.profiles import Profile
from bulkgen.providers.reply import CallFailure
from bulkgen.records import JUDGE, SentBatch, UsageTotals
from bulkgen.runtime import RunContext, Stop
from bulkgen.send.budget import Budget
from bulkgen.text import format_count, format_usd, shorten

# A waiting loop wakes at least this often, to check for a reason to stop and to report progress.
TICK_S = 0.1

SIGNAL = Stop("signal", "The run was interrupted. Run the same command to continue.")
DEADLINE = Stop("deadline", "The run reached its deadline. Run the same command to continue.")
LEASE_EXPIRED = Stop(
    "outage", "The lease that locks the output could not be renewed. Check the storage, and run again."
)
CANCEL_TIMED_OUT = Stop("batch", "A cancelled batch has not ended yet. Run again later to collect its results.")
BATCHES_NOT_RUN = Stop(
    "outage",
    "The provider ended several batches without running any of their requests. Run again later, or set due to fall "
    "back to live requests.",
)

# These reasons only explain why rows were left unsent, so they are dropped if every row is done.
REASONS_FOR_UNSENT_ROWS = ("deadline", "budget", "quota", "outage")
# These reasons can be caused by the rows that happened to be sent first.
REASONS_ROWS_CAN_CAUSE = ("auth", "credit", "model", "endpoint", "all_failing", "outage")


class SendResult(NamedTuple):
    """The result of sending a run's rows."""

    totals: UsageTotals
    stop: Stop | None = None
    # The rate limits that the run learned, and what held it back for most of the time.
    rate_limits: dict[str, float | str | None] | None = None
    # The reason why each endpoint was retired, by the endpoint's name.
    retired: dict[str, str] | None = None


class Blocker(NamedTuple):
    """A condition that pauses sending, and the stop that follows if it lasts for longer than the job's patience."""

    name: str
    stop: Stop


class StopController:
    """Tracks whether the run is stopping, and why. The first reason that it is given is the one that is reported.

    A run that is stopping sends nothing new, and waits up to `grace_s` for the replies that are being paid for.
    """

    def __init__(
        self,
        context: RunContext,
        *,
        grace_s: float,
        patience_s: float,
        find_blocker: Callable[[], Blocker | None],
        check_journal: Callable[[], None],
    ) -> None:
        self._context = context
        self._grace_s = grace_s
        self._patience_s = patience_s
        self._find_blocker = find_blocker
        self._check_journal = check_journal
        self.stop: Stop | None = None
        self.error: BaseException | None = None
        # The name of the current blocker, or an empty string.
        self.blocked_by = ""
        self._last_unblocked_at = context.clock.monotonic()
        self._journal_checked_at = -math.inf
        self._grace_ends_at: float | None = None

    @property
    def is_stopping(self) -> bool:
        return self.stop is not None or self.error is not None

    def request_stop(self, stop: Stop) -> None:
        self.stop = self.stop or stop

    def abort(self, error: BaseException) -> None:
        """End the run with this error, once the replies in flight have arrived."""
        self.error = self.error or error

    def poll(self, now: float, in_flight: int) -> None:
        """Check for the reasons to stop that do not come from a reply, and start the grace period after any stop."""
        if self._context.interrupts.count:
            self.request_stop(SIGNAL)
        elif now >= self._context.deadline_at:
            self.request_stop(DEADLINE)
        elif not self.is_stopping:
            self._poll_blocker(now)
            self._poll_journal(now)

        if self.is_stopping and self._grace_ends_at is None:
            self._grace_ends_at = now + self._grace_s
            if self._context.interrupts.count and in_flight:
                waiting = f"Waiting up to {self._grace_s:g} s for {format_count(in_flight, 'request')}"
                self._context.observer.warn(f"Stopping. {waiting}. Interrupt again to stop without waiting.")

    def is_grace_over(self, now: float) -> bool:
        """Return whether to stop waiting for the replies in flight. A second signal ends the wait at once."""
        if self._context.interrupts.count > 1:
            return True
        return self._grace_ends_at is not None and now >= self._grace_ends_at

    def _poll_blocker(self, now: float) -> None:
        blocker = self._find_blocker()
        if blocker is None:
            self.blocked_by = ""
            self._last_unblocked_at = now
            return
        self.blocked_by = blocker.name
        if now - self._last_unblocked_at > self._patience_s:
            self.request_stop(blocker.stop)

    def _poll_journal(self, now: float) -> None:
        if now - self._journal_checked_at < TICK_S:
            return
        self._journal_checked_at = now
        try:
            self._check_journal()
        except RunError as error:
            self.abort(error)


def for_failure(reason: str, failure: CallFailure, profile: Profile) -> Stop:
    """Return a stop with advice for this reason, followed by the provider's error."""
    if failure.code == "connection" and reason == "endpoint":
        return Stop(reason, shorten(failure.message, 400))
    key = (
        f"Check the key in {profile.key_env}."
        if profile.key_env
        else "Set api_key_env to the name of the variable that holds your key."
    )
    advice = {
        "auth": f"The provider refused the key. {key}",
        "credit": "The account is out of credit. Top it up, and run again.",
        "model": "The provider will not serve this model. Check the model's name.",
        "endpoint": "That address does not serve chat completions. Check base_url, which often ends in /v1.",
        "quota": "The provider's quota is used up for now. Run again later.",
        "outage": "The provider is not answering. Check base_url, or run again later.",
    }
    if failure.code.lower() == UNSUPPORTED_OPERATION_CODE:
        advice["model"] = (
            "This deployment does not take live chat requests. If it is for batches, run with batch and without due, "
            "or add an endpoint with a second deployment."
        )
    return Stop(reason, f"{advice[reason]} ({failure.code}: {shorten(failure.message, 300)})")


def for_job_failure(failure: CallFailure, profile: Profile) -> Stop:
    return for_failure(failure.stop_reason or "endpoint", failure, profile)


def for_route(stop: Stop, route: str) -> Stop:
    """Return the stop with the name of the table that its advice is about, unless that is the job itself."""
    return stop._replace(message=f"[{route}]: {stop.message}") if route else stop


def for_all_failing(which_rows: str, failure: CallFailure) -> Stop:
    advice = f"{which_rows} failed as {failure.code}. Fix the job or the account, and run again."
    return Stop("all_failing", f"{advice} ({shorten(failure.message, 300)})")


def for_unusable_verdicts(rows: int, failure: CallFailure) -> Stop:
    if failure.code == TRUNCATED.code:
        advice = "Give the judge enough tokens to finish its reply"
    else:
        advice = "Choose a model that can reply in JSON, or remove any request for another format from the criteria"
    message = f"The judge gave no usable verdict for {rows} rows. {advice}, and run again. The answers are kept."
    return for_route(Stop("all_failing", f"{message} ({failure.code}: {shorten(failure.message, 300)})"), JUDGE)


def for_fallback(requested: str, served: str | None) -> Stop:
    other = f'"{served}"' if served and served != requested else "another model"
    return Stop(
        "model",
        f'The provider served {other} in place of "{requested}". Check the model\'s name, or set allow_fallback to '
        "accept other models.",
    )


def for_billing_source(allowed: str, actual: str) -> Stop:
    return Stop(
        "billing_source",
        f'Requests are now billed to "{actual}", but billing_source allows only "{allowed}". Check your account, or '
        "change billing_source.",
    )


def for_budget(config: CostConfig, budget: Budget, now: float) -> Stop:
    """Return the stop for a budget that cannot cover the next request."""
    if budget.is_unenforceable:
        return Stop(
            "budget",
            "The provider's replies do not say what they cost, so the budget cannot be enforced. Add prices to the "
            "job.",
        )
    usd, tokens = budget.spent(now)
    amounts = []
    if config.budget is not None:
        amounts.append(f"{format_usd(usd)} of {format_usd(config.budget)}")
    if config.token_budget is not None:
        amounts.append(f"{tokens:,} of {config.token_budget:,} tokens")
    used = f"{' and '.join(amounts)} used this {config.budget_per}"
    later = "run again" if config.budget_per == "run" else f"run again next {config.budget_per} (UTC)"
    reason = (
        " The results of the provider's tools could cost more than what is left." if budget.reserves_for_tools else ""
    )
    return Stop("budget", f"The budget cannot cover the next request: {used}.{reason} Raise the budget, or {later}.")


def for_unaffordable_rows(row_ids: list[str]) -> Stop:
    rows = f"row {row_ids[0]} and {len(row_ids) - 1} more" if len(row_ids) > 1 else f"row {row_ids[0]}"
    return Stop(
        "budget",
        f"The highest possible cost of {rows} is above the whole budget. Raise the budget, or set a low max_tokens.",
    )


def for_open_batches(batches: list[SentBatch]) -> Stop:
    """Return the stop for a run that ends while batches are open, or before the provider would accept one."""
    if not batches:
        return Stop("batch", "The provider's queue has no room for a batch yet. Run again later.")
    subject = "1 batch is" if len(batches) == 1 else f"{len(batches):,} batches are"
    requests = format_count(sum(batch.requests for batch in batches), "request")
    message = f"{subject} open, with {requests}."
    if any(batch.candidate_ids for batch in batches):
        message += " A batch cannot be cancelled if the provider never confirmed that it was created."
    return Stop("batch", f"{message} Run again later to collect the results.")


def describe_refused_cancel(batch: SentBatch, failure: CallFailure) -> str:
    problem = f"The provider did not cancel the batch {batch.id}, which is still running and will be billed."
    return f"{problem} ({failure.code}: {shorten(failure.message, 300)})"


def for_refused_cancel(description: str, *, was_requested: bool) -> Stop:
    """Return the stop for a batch that is open after a refused cancel, which the user asked for or `due` caused."""
    return Stop("endpoint" if was_requested else "batch", f"{description} A later run collects it once it has ended.")


def for_unknown_batch(batch: SentBatch, detail: str) -> Stop:
    name = batch.id or f"of {format_count(batch.requests, 'request')}"
    problem = f"The provider does not know the batch {name}, or no longer has its results."
    advice = f"Run with the address and key that sent it, or give it up with `{command_name('cancel', forget=True)}`."
    return Stop("endpoint", f"{problem} {advice} ({shorten(detail, 200)})")


def for_batch_failure(failure: CallFailure, profile: Profile) -> Stop:
    """Return the stop for a refused call to the batch API, or for a batch that failed the provider's validation."""
    if failure.stop_reason and failure.stop_reason != "endpoint":
        return for_failure(failure.stop_reason, failure, profile)
    return Stop("endpoint", f"The provider refused the batch. ({failure.code}: {shorten(failure.message, 400)})")
