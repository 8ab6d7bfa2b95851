"""Select the rows that `retry` sends in each step."""

from collections.abc import Callable

from bulkgen.commands.steps.support.step import StepRun
from bulkgen.plan.prepare import RetrySelection
from bulkgen.records import ScannedRow
from bulkgen.state.decide import Decision
from bulkgen.state.output_rows import index_answered_ids


def select_for_step(
    retry: RetrySelection, step: StepRun, all_steps: list[StepRun], *, with_mended_rows: bool
) -> RetrySelection:
    """Return the selection for one step.

    An id of the joined output also selects the failed row that it was made from. With `with_mended_rows`, the rows
    whose earlier texts this retry has replaced are selected too.
    """
    index = all_steps.index(step)
    later_suffixes = _count_suffixes(all_steps[index + 1 :])
    parent_ids = {row_id.rsplit("/", count)[0] for row_id in retry.ids for count in range(1, later_suffixes + 1)}
    mended: list[tuple[Callable[[str], bool], int]] = []
    for position, earlier in enumerate(all_steps[:index]):
        if with_mended_rows and earlier.retry and earlier.name in step.needed_steps:
            is_answered = index_answered_ids(earlier.session.journal, earlier.run_number)
            mended.append((is_answered, _count_suffixes(all_steps[position + 1 : index + 1])))

    def also_selects(scanned: ScannedRow, decision: Decision) -> bool:
        if decision.failure and scanned.id in parent_ids:
            return True
        return decision.should_send and any(
            is_answered(scanned.id.rsplit("/", suffixes)[0]) for is_answered, suffixes in mended
        )

    return retry._replace(also_selects=also_selects)


def _count_suffixes(steps: list[StepRun]) -> int:
    """Return how many parts these steps add to an id."""
    return sum(len(step.config.reading.dimensions) for step in steps)
