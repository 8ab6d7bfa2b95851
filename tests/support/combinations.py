"""Chooses some of the combinations of a test's parameters, so that `make test` stays quick. CI runs them all.

Every test runs with every value of its parameters, except that it may get only one value of those in `ALTERNATING`.
"""

from zlib import crc32

# `machine` and `seed` choose a random history. The others repeat a whole test, such as with and without the journal.
ALTERNATING = ("batch_shop", "batches", "maybe_lose_journal", "write_job", "machine", "seed")


def sample_combinations(items):
    """Return the items that are chosen, in their original order."""
    by_test = {}
    for item in items:
        by_test.setdefault((item.path, item.originalname, item.cls), []).append(item)
    chosen = {item for cases in by_test.values() for item in _sample_cases(cases)}
    return [item for item in items if item in chosen]


def _sample_cases(cases):
    """Choose cases by stepping through the values of all the parameters together, each from its own starting point."""
    if len(cases) == 1:
        return cases
    parameters = _list_parameters(cases[0])
    indexes = [_number_values(cases, names) for names in parameters]
    sizes = [max(column) + 1 for column in indexes]
    count = max([1, *(size for names, size in zip(parameters, sizes, strict=True) if names[0] not in ALTERNATING)])
    # The starting points depend on the test's name, so that different tests get different combinations.
    starts = [crc32(f"{cases[0].originalname} {names}".encode()) >> 8 for names in parameters]
    wanted = {tuple((start + turn) % size for start, size in zip(starts, sizes, strict=True)) for turn in range(count)}
    return [case for case, *combination in zip(cases, *indexes, strict=True) if tuple(combination) in wanted]


def _list_parameters(case):
    """Return the names in each `parametrize` mark, followed by the name of each fixture that has parameters."""
    marked = [mark.args[0] for mark in case.iter_markers("parametrize")]
    groups = [names.replace(",", " ").split() if isinstance(names, str) else list(names) for names in marked]
    return groups + [[name] for name in case.callspec.params if not any(name in group for group in groups)]


def _number_values(cases, names):
    """Return the position of each case's value among all the values of one parameter."""
    numbers = {}
    # The values are told apart by identity, because many cannot be hashed.
    keys = (tuple(id(case.callspec.params[name]) for name in names) for case in cases)
    return [numbers.setdefault(key, len(numbers)) for key in keys]
