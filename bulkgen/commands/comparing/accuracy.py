"""The statistics of `compare --gold`: accuracy, its interval, confusions, and whether two candidates really differ."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from itertools import combinations
from statistics import NormalDist
from typing import Any

from bulkgen.commands.comparing.gold import Mark
from bulkgen.commands.comparing.gold_values import fold_text
from bulkgen.io.cells import format_value
from bulkgen.results import Candidate, Confusion, Difference
from bulkgen.text import shorten

SIGNIFICANCE_LEVEL = 0.05
MAX_CONFUSIONS = 5
MAX_CONFUSION_LENGTH = 80


def with_accuracy(candidate: Candidate, marks: Collection[Mark]) -> Candidate:
    """Return the candidate with the scores of its finished rows. It has none if it stopped before the first."""
    if not marks:
        return candidate
    right = sum(mark.is_right for mark in marks)
    low, high = wilson_interval(right, len(marks))
    return replace(
        candidate,
        right=right,
        accuracy=right / len(marks),
        accuracy_low=low,
        accuracy_high=high,
        confusions=_count_confusions(marks),
    )


def rank_candidates(candidates: list[Candidate]) -> list[Candidate]:
    """Return the candidates that have a score, with the most accurate first, and the cheaper of two equal ones."""
    scored = [candidate for candidate in candidates if candidate.accuracy is not None]
    return sorted(scored, key=lambda candidate: (-(candidate.accuracy or 0), candidate.projected_cost_usd or 0))


def find_differences(candidates: list[Candidate], marks: dict[str, dict[str, Mark]]) -> list[Difference]:
    """Test each pair of candidates on the rows that both finished. The most accurate candidate's pairs come first."""
    differences = []
    for first, second in combinations((candidate.name for candidate in rank_candidates(candidates)), 2):
        pairs = [(mark, marks[second][row_id]) for row_id, mark in marks[first].items() if row_id in marks[second]]
        if not pairs:
            continue
        # Rows that were made from one row of the input are not independent, so together they count once.
        leads: Counter[int] = Counter()
        for mark, other in pairs:
            leads[mark.input_number] += mark.is_right - other.is_right
        wins = sum(lead > 0 for lead in leads.values())
        losses = sum(lead < 0 for lead in leads.values())
        p_value = mcnemar_p_value(wins, losses)
        better, worse = (first, second) if wins >= losses else (second, first)
        differences.append(
            Difference(
                better=better,
                worse=worse,
                wins=max(wins, losses),
                losses=min(wins, losses),
                p_value=p_value,
                within_chance=p_value >= SIGNIFICANCE_LEVEL,
            )
        )
    return differences


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """Return the ends of the 95% Wilson score interval for a proportion."""
    z = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2)
    centre = (successes + z**2 / 2) / (trials + z**2)
    margin = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    # Rounding errors would otherwise leave an accuracy of 0 or 1 outside its own interval.
    return (centre - margin if successes else 0.0), (centre + margin if successes < trials else 1.0)


def mcnemar_p_value(wins: int, losses: int) -> float:
    """Return the two-sided p-value of McNemar's exact test, from the rows that only one candidate got right."""
    tail = sum(math.comb(wins + losses, count) for count in range(min(wins, losses) + 1))
    return min(1.0, 2 * tail / (1 << (wins + losses)))


def _count_confusions(marks: Collection[Mark]) -> list[Confusion]:
    """Return the commonest pairs of a known answer and a wrong one, each as it was first spelled."""
    groups: dict[tuple[str, str, str | None], list[Mark]] = {}
    for mark in marks:
        if not mark.is_right:
            groups.setdefault((fold_text(mark.expected), fold_text(mark.answer), mark.error_code), []).append(mark)
    return [
        Confusion(
            expected=_format_briefly(first.expected),
            answer=None if first.error_code else _format_briefly(first.answer),
            error_code=first.error_code,
            rows=1 + len(others),
        )
        for first, *others in sorted(groups.values(), key=len, reverse=True)[:MAX_CONFUSIONS]
    ]


def _format_briefly(value: Any) -> str:
    return shorten("null" if value is None else format_value(value), MAX_CONFUSION_LENGTH)
