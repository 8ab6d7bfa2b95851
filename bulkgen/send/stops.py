"""Why a run stops early, in words that give the way out."""

import math
from collections.abc import Callable
from typing import NamedTuple

from bulkgen.config.settings import JobConfig
from bulkgen.errors import RunError
from bulkgen.providers.profiles import Profile
from bulkgen.providers.reply import Fault
from bulkgen.records import SentBatch, UsageTotals
from bulkgen.runtime import RunContext, Stop
from bulkgen.send.budget import Budget
from bulkgen.text import count_of, format_usd, shorten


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


def for_budget(config: JobConfig, budget: Budget, now: float) -> Stop:
    if budget.is_blind:
        return Stop("budget", "Replies do not say what they cost, so no budget can be held. Add prices to the job.")
    usd, tokens = budget.spent(now)
    used = [f"{format_usd(usd)} of {format_usd(config.costs.budget)}"] if config.costs.budget is not None else []
    used += [f"{tokens:,} of {config.costs.token_budget:,} tokens"] if config.costs.token_budget is not None else []
    later = "run again" if config.costs.budget_per == "run" else f"run again next {config.costs.budget_per} (UTC)"
    spent = f"{' and '.join(used)} used this {config.costs.budget_per}"
    return Stop("budget", f"The budget cannot cover the next request: {spent}. Raise it, or {later}.")


def for_fallback(requested: str, served: str | None) -> Stop:
    other = f'"{served}"' if served and served != requested else "another model"
    return Stop("model", f'The provider served {other} in place of "{requested}". Mend model, or set allow_fallback.')


def for_billing_source(wanted: str, found: str) -> Stop:
    return Stop("billing_source", f'Requests are now billed to "{found}", and billing_source allows only "{wanted}".')


# Whether, and why, a run stops sending. The first reason stands.


JOURNAL_WATCH_S = 0.1


class StopController:
    def __init__(
        self,
        config: JobConfig,
        context: RunContext,
        obstacle: Callable[[], Obstacle | None],
        require_journal: Callable[[], None],
    ) -> None:
        self._config, self._context, self._obstacle = config, context, obstacle
        self._require_journal, self._journal_seen_at = require_journal, -math.inf
        self.stop: Stop | None = None
        self.crash: BaseException | None = None
        # The name of what must pass before anything more is sent.
        self.hindered_by = ""
        self._unhindered_at = context.clock.monotonic()
        self._give_up_at: float | None = None

    @property
    def is_on(self) -> bool:
        return self.stop is not None or self.crash is not None

    def halt(self, stop: Stop) -> None:
        self.stop = self.stop or stop

    def abort(self, error: BaseException) -> None:
        """End the run with this error, once the replies that are being paid for are in."""
        self.crash = self.crash or error

    def watch(self, now: float, in_flight: int) -> None:
        """Look for the reasons that no reply brings."""
        if self._context.interrupts.count:
            self.halt(SIGNAL)
        elif now >= self._context.deadline_at:
            self.halt(DEADLINE)
        elif not self.is_on:
            self._watch_obstacle(now)
            self._watch_journal(now)
        if self.is_on and self._give_up_at is None:
            self._give_up_at = now + self._config.stopping.grace
            if self._context.interrupts.count and in_flight:
                waiting = f"Waiting up to {self._config.stopping.grace:g} s for {count_of(in_flight, 'request')}"
                self._context.observer.warn(f"Stopping. {waiting}; stop again to give up.")

    def _watch_obstacle(self, now: float) -> None:
        if (obstacle := self._obstacle()) is None:
            self.hindered_by, self._unhindered_at = "", now
            return
        self.hindered_by = obstacle.name
        if now - self._unhindered_at > self._config.retries.patience:
            self.halt(obstacle.stop)

    def _watch_journal(self, now: float) -> None:
        if now - self._journal_seen_at >= JOURNAL_WATCH_S:
            self._journal_seen_at = now
            try:
                self._require_journal()
            except RunError as error:
                self.abort(error)

    def has_waited_enough(self, now: float) -> bool:
        return self._context.interrupts.count > 1 or (self._give_up_at is not None and now >= self._give_up_at)


# What a run's sending came to.


class SendResult(NamedTuple):
    totals: UsageTotals
    stop: Stop | None = None
    pace: dict[str, float | str | None] | None = None
    # By name, why each endpoint was retired.
    retired: dict[str, str] | None = None
