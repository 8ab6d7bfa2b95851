"""Decide which stops and refusals of one step keep another from sending."""

from collections.abc import Collection, Iterable

from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.steps.support.step import StepRun
from bulkgen.providers.profiles import build_url
from bulkgen.runtime import Stop
from bulkgen.send.stops import DEADLINE, LEASE_EXPIRED

REASONS_THAT_END_THE_RUN = ("budget", "deadline", "signal")
# These would happen again to a step with the same address and key, and the second group to one with the same model too.
ACCOUNT_REASONS = ("auth", "credit", "billing_source")
MODEL_REASONS = ("quota", "outage")


def find_holding_stop(step: StepRun, all_steps: Iterable[StepRun]) -> Stop | None:
    """Return the stop so far in this run that keeps the step from sending, if there is one."""
    if step.stop and step.stop.reason != "batch":
        return step.stop
    for other in all_steps:
        if other.stop and _holds_back(other.stop, other, step):
            return other.stop
    context = step.session.context
    return DEADLINE if context.clock.monotonic() >= context.deadline_at else None


def refusal_stops_job(sessions: StepSessions, name: str, sending: Collection[str], input_digest: str | None) -> bool:
    """Return whether the guard's refusal of a step stops a command in which only the `sending` steps may send.

    Any other step is left as it was, unless it is refused on a new input, which a later step would then send from.
    """
    assert sessions.config
    if name in sending:
        return True
    if input_digest == sessions.steps[name].journal.state().last_run.input_digest:
        return False
    names = list(sessions.steps)
    later_names = names[names.index(name) + 1 :]
    return any(later in sending and sessions.config.steps[later].reruns.on_change != "redo" for later in later_names)


def _holds_back(stop: Stop, stopped: StepRun, step: StepRun) -> bool:
    if stop.reason in REASONS_THAT_END_THE_RUN or stop == LEASE_EXPIRED:
        return True
    if stop.reason in MODEL_REASONS and _list_models(stopped) != _list_models(step):
        return False
    return stop.reason in (*ACCOUNT_REASONS, *MODEL_REASONS) and _list_accounts(stopped) == _list_accounts(step)


def _list_accounts(step: StepRun) -> set[tuple[object, ...]]:
    return {(build_url(item.profile, ""), item.key, *sorted(item.headers.items())) for item in step.credentials}


def _list_models(step: StepRun) -> set[str | None]:
    prompts = step.config.prompts
    models = {prompts.flag_params.get("model") or prompts.model, step.config.judge_model}
    return models | {item.endpoint.model for item in step.credentials}
