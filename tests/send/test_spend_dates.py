"""A budget's period holds what was really spent in it, even if some run had the wrong time."""

import pytest

from bulkgen.records import DAY_S, Run, UsageTotals
from bulkgen.send.spend_dates import total_with_corrected_days


@pytest.mark.parametrize(
    ("days", "today", "expected"),
    [
        ([50, 51, 51], 52, {50: 1, 51: 2}),
        ([50, 400], 52, {50: 1, 52: 1}),
        ([400, 400, 51], 53, {51: 3}),
        ([50, 53, 51, 52], 53, {50: 1, 51: 2, 52: 1}),
        ([50, 3, 51], 51, {50: 2, 51: 1}),
        ([50, 51], 3, {3: 2}),
    ],
)
def test_spend_is_moved_to_a_day_that_fits_the_order_of_the_runs(days, today, expected):
    runs = [(Run(1, "run", None, day * DAY_S, 1), UsageTotals(usd_by_day={day: 1.0})) for day in days]
    assert total_with_corrected_days(runs, today * DAY_S).usd_by_day == expected


def test_restored_spend_from_the_far_future_does_not_use_up_each_day():
    restored = (Run(1, "restore", None, 50 * DAY_S, 1), UsageTotals(tokens_by_day={49: 1, 51: 2, 400: 4}))
    assert total_with_corrected_days([restored], 50 * DAY_S).tokens_by_day == {49: 1, 50: 2, 0: 4}
