"""`[notify]`: tell a webhook how a `run` or a `retry` ended.

An error's message can quote a row, a provider or a path, so a notice's text is made only of the sentences here, of
numbers, and of the job's name.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import PurePath

from bulkgen.commands.unattended.outdated_texts import describe_outdated
from bulkgen.commands.unattended.webhooks import post_to_webhook
from bulkgen.config.load import is_job_file
from bulkgen.config.notify import ON_FAILURE, ON_SUCCESS, expand_webhook_url
from bulkgen.errors import BulkgenError, GuardError, JobError, LockedError, OldInputError
from bulkgen.io.sources import is_local_path
from bulkgen.records import STATUSES, Json
from bulkgen.results import EXIT_FAILED_ROWS, PublishError, Summary
from bulkgen.runtime import RunContext
from bulkgen.text import format_cost, format_count

SUMMARY_FIELDS = ("exit_code", "stopped", "rows", *STATUSES, "stale", "cost_usd")
MAX_NAME_LENGTH = 80
NOTHING_TO_DO = "There is nothing to do."

# Each of these pairs says what happened, after the job's name, and what to do next.
ENDING_BY_STOP_REASON = {
    "auth": ("stopped because the provider did not accept its key", "Check the key, and run it again."),
    "credit": ("stopped because the provider's account is out of credit", "Add credit, and run it again."),
    "model": ("stopped because the provider does not offer its model", "Check the model's name, and run it again."),
    "endpoint": ("stopped because it cannot use the provider's address", "Check the address, and run it again."),
    "billing_source": (
        "stopped because the provider billed another source than the job allows",
        "Check the provider's account, and run it again.",
    ),
    "all_failing": ("stopped because one request after another failed", "Fix the cause that its log gives."),
    "budget": ("stopped at its budget", "Raise the budget, or leave the rest to later runs."),
    "deadline": ("stopped at its deadline", "The next run goes on from here."),
    "quota": ("stopped because the provider's quota is used up", "Run it again once the quota has been renewed."),
    "outage": ("stopped because the provider or the storage was not working", "Run it again later."),
    "batch": ("is waiting for the provider to finish a batch", "A later run collects the answers."),
    "signal": ("was interrupted", "Run it again to go on from here."),
}
# The first class that matches is used.
ENDING_BY_ERROR: dict[type[BaseException], tuple[str, str]] = {
    LockedError: (
        "did not go ahead, because another run is using its output",
        "If this happens again, check whether that run is stuck.",
    ),
    OldInputError: (
        "was refused because its input is too old, and nothing was sent",
        "Check why no new input has arrived.",
    ),
    GuardError: (
        "was refused because it would change too much or its input looks broken, and nothing was sent",
        "Check the input and any recent edit of the job; its log says how to go ahead if the change is meant.",
    ),
    JobError: (
        "could not run because of a mistake in its settings, its environment or its input",
        "Fix the mistake that its log names, and run it again.",
    ),
    **dict.fromkeys(
        (BulkgenError, OSError),
        (
            "failed because of a problem with the machine, the storage or the job's own code",
            "The answers so far are saved, so fix the problem that its log names and run it again.",
        ),
    ),
    BaseException: ("ended with an unexpected error", "Run it again, and report the error in its log if it returns."),
}


def run_and_notify(run: Callable[[], Summary], urls: Mapping[str, str], target: str, context: RunContext) -> Summary:
    """Call `run`, and send one notice of its result or its error. The variables in `urls` are not expanded yet."""
    try:
        summary = run()
    except BaseException as error:
        if isinstance(error, PublishError) and not context.interrupts.count:
            _notify_of_summary(error.summary, urls, target, context)
        else:
            notify_of_error(error, urls, target, context)
        raise
    _notify_of_summary(summary, urls, target, context)
    return summary


def _notify_of_summary(summary: Summary, urls: Mapping[str, str], target: str, context: RunContext) -> None:
    only_waits = summary.stopped == "batch" and not (
        summary.exit_code == PublishError.exit_code or _has_unapplied_file(summary) or _has_too_many_failed(summary)
    )
    key = ON_SUCCESS if summary.exit_code == 0 or only_waits else ON_FAILURE
    notice = {"text": describe_summary(summary, target)} | {name: getattr(summary, name) for name in SUMMARY_FIELDS}
    _send(notice, urls, key, context)


def _has_unapplied_file(summary: Summary) -> bool:
    return any(file.problem for file in summary.applied or ())


def _has_too_many_failed(summary: Summary) -> bool:
    parts = summary.steps.values() or [summary]
    return any(part.exit_code == EXIT_FAILED_ROWS or part.also_exceeds_max_failed for part in parts)


def notify_of_error(error: BaseException, urls: Mapping[str, str], target: str, context: RunContext) -> None:
    """Send the notice of a run that has no summary."""
    fields: Json = dict.fromkeys(SUMMARY_FIELDS)
    if context.interrupts.count and isinstance(error, BulkgenError):
        event, advice = ENDING_BY_STOP_REASON["signal"]
        fields |= {"exit_code": context.interrupts.exit_code, "stopped": "signal"}
    else:
        event, advice = next(ending for kind, ending in ENDING_BY_ERROR.items() if isinstance(error, kind))
        fields["exit_code"] = error.exit_code if isinstance(error, BulkgenError) else BulkgenError.exit_code
    if isinstance(error, BulkgenError):
        advice = _add_outdated_rows(advice, error.outdated_in_shop)
    _send({"text": f"{name_job(target)} {event}. {advice}"} | fields, urls, ON_FAILURE, context, error)


def describe_summary(summary: Summary, target: str) -> str:
    """Say how a run ended, and what to do next."""
    event, advice = _describe_ending(summary)
    other_rows = {"waiting for review": summary.waiting, "failed": summary.failed, "not answered yet": summary.pending}
    facts = [f"{summary.ok:,} of {format_count(summary.rows, 'row')} ready"]
    facts += [f"{count:,} {label}" for label, count in other_rows.items() if count]
    if summary.requests and summary.cost_usd is not None:
        facts.append(f"at a cost of {format_cost(summary.cost_usd, summary.unpriced_requests)}")
    return f"{name_job(target)} {event}: {', '.join(facts)}. {_add_outdated_rows(advice, summary.outdated_in_shop)}"


def _add_outdated_rows(advice: str, base_ids: list[str] | None) -> str:
    """Add the number of outdated rows. Their ids are left to the log, because an id is a row's text."""
    if not base_ids:
        return advice
    warning = f"{describe_outdated(len(base_ids))}, which its log names."
    return warning if advice == NOTHING_TO_DO else f"{advice} {warning}"


def _describe_ending(summary: Summary) -> tuple[str, str]:
    if summary.exit_code == PublishError.exit_code:
        advice = "The answers are saved, so fix the problem that its log names and run it again before you import."
        return "could not write all of its files", advice
    event, advice = ENDING_BY_STOP_REASON[summary.stopped] if summary.stopped else ("finished", "")
    # A wait for a batch needs no action, so it must not hide something that does.
    if summary.stopped in (None, "batch") and _has_unapplied_file(summary):
        advice = "Correct or remove the files that are still in its folder of decisions."
        return f"{event}, but could not apply all the editors' decisions", advice
    if summary.stopped in (None, "batch") and _has_too_many_failed(summary):
        advice = "Its report says why they failed, and the retry command sends them again."
        return f"{event}, and has failed rows" if summary.stopped else "finished with failed rows", advice
    if summary.stopped:
        return event, advice
    if summary.waiting:
        return event, "Have an editor review the waiting texts."
    if summary.failed:
        return event, "Its report says why rows failed."
    return event, "A later run sends the rest." if summary.pending else NOTHING_TO_DO


def name_job(target: str) -> str:
    """Name the job by its file, without any character that a chat tool reads as a mention, a link or markup."""
    if not is_local_path(target):
        return "The bulkgen job"
    # Dots go too, because a name such as shop.com would become a link. No domain ends in .toml.
    stem = re.sub(r"[^\w -]+|(?<![^\W_])_+", "-", PurePath(target).stem[:MAX_NAME_LENGTH])
    if not is_job_file(target):
        return f"The bulkgen job for {stem}"
    return f"The bulkgen job {stem}{'-' if stem.lower().endswith('www') else '.'}toml"


def _send(
    notice: Json, urls: Mapping[str, str], key: str, context: RunContext, run_error: BaseException | None = None
) -> None:
    try:
        url = expand_webhook_url(key, urls.get(key, ""))
    except JobError as error:
        # If this URL is why the run was refused, the run's own error says so.
        if error.args != (run_error and run_error.args):
            context.observer.alert(f"No notice was sent. {error}")
        return
    if url and (problem := post_to_webhook(url, notice, context.interrupts.create_upload_cancel_check())):
        context.observer.alert(f"The notice for [notify] {key} was not delivered: {problem}. Check its URL.")
