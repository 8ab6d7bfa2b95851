"""Corrects the days on which runs spent, where the order of the runs shows that a clock was wrong.

Spend that is dated in the future would otherwise count against every period until then, and spend that is dated too
early would count against none. The ledger keeps the times as they were recorded.
"""

from typing import TypeVar

from msgspec import structs

from bulkgen.records import DAY_S, Run, UsageTotals

Amount = TypeVar("Amount", int, float)


def total_with_corrected_days(runs: list[tuple[Run, UsageTotals]], now: float) -> UsageTotals:
    """Add up the totals of these runs, which are in order, with each run's spend on a day on which it can have run."""
    today = int(now // DAY_S)
    start_days = [int(run.started_at // DAY_S) for run, _ in runs]
    corrected = []
    for index, (run, totals) in enumerate(runs):
        start_day = start_days[index]
        previous_day = start_days[max(0, index - 1)]
        next_day = start_days[index + 1] if index + 1 < len(runs) else today
        is_out_of_order = previous_day <= next_day <= today and not previous_day <= start_day <= next_day

        new_days = {}
        for day in totals.usd_by_day.keys() | totals.tokens_by_day.keys():
            if run.command == "restore":
                # An output does not say which run spent an amount, so one from the far future cannot be dated.
                new_days[day] = min(day, today) if day <= today + 1 else 0
            elif is_out_of_order:
                new_days[day] = min(max(day, previous_day), next_day)
            elif day > today:
                new_days[day] = next((later for later in start_days[index:] if later <= today), today)
        corrected.append(
            structs.replace(
                totals,
                usd_by_day=_move_days(totals.usd_by_day, new_days),
                tokens_by_day=_move_days(totals.tokens_by_day, new_days),
            )
        )
    return UsageTotals.total(corrected)


def _move_days(amounts: dict[int, Amount], new_days: dict[int, int]) -> dict[int, Amount]:
    moved: dict[int, Amount] = {}
    for day, amount in amounts.items():
        new_day = new_days.get(day, day)
        moved[new_day] = moved.get(new_day, 0) + amount
    return moved
