"""Choose the input rows that a preview takes through the steps, which need not all answer the same rows."""

from itertools import compress, count, zip_longest

from bulkgen.plan.planner import Plan


def mark_answerable_inputs(plan: Plan) -> bytearray:
    """Return a byte for each input row, by its number, which is 1 if the step can answer a row that is made of it."""
    marks = bytearray()
    for number in plan.staging.answerable_inputs():
        marks.extend(bytes(max(0, number + 1 - len(marks))))
        marks[number] = 1
    return marks


def choose_input_rows(steps: list[bytearray], wanted: int) -> list[int]:
    """Return the numbers of up to `wanted` input rows from across the input, given each step's marks.

    Rows that more steps can answer are preferred. Where there is room, every step gets at least one.
    """
    scores = bytearray(min(sum(marks), 255) for marks in zip_longest(*steps, fillvalue=0))
    total = len(scores) - scores.count(0)
    wanted = min(wanted, total)
    # Start from the middle of each of `wanted` equal slices, so that a second preview takes the same rows if it can.
    indexes = {total * (2 * sample + 1) // (2 * wanted) for sample in range(wanted)}
    starts = [number for index, number in enumerate(compress(count(), scores)) if index in indexes]
    chosen = []
    for start in starts:
        best = next(score for score in range(min(len(steps), 255), 0, -1) if score in scores)
        chosen.append(_find_from(scores, best, start))
        scores[chosen[-1]] = 0

    replaceable = len(chosen) - 1
    for marks in steps:
        if replaceable > 0 and any(marks) and not any(number < len(marks) and marks[number] for number in chosen):
            chosen[replaceable] = _find_from(marks, 1, chosen[replaceable])
            replaceable -= 1
    return sorted(chosen)


def _find_from(values: bytearray, value: int, start: int) -> int:
    """Return the first index of a value from `start` on, or else its last index before that."""
    index = values.find(value, start)
    return index if index >= 0 else values.rindex(value)
