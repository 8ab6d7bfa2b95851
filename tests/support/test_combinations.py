from dataclasses import dataclass
from itertools import product
from types import SimpleNamespace

import pytest
from combinations import sample_combinations


@dataclass(eq=False)
class Case:
    """The part of a pytest item that the sampling reads."""

    originalname: str
    callspec: SimpleNamespace
    marked: list
    path = "test_file.py"
    cls = None

    def iter_markers(self, name):
        return [pytest.mark.parametrize(names, []).mark for names in self.marked]


def sample(name, marked, **values):
    """Return the values that each chosen case has, out of a case for every combination."""
    combinations = [dict(zip(values, combination, strict=True)) for combination in product(*values.values())]
    cases = [Case(name, SimpleNamespace(params=params), marked) for params in combinations]
    return [tuple(case.callspec.params.values()) for case in sample_combinations(cases)]


def test_each_value_is_run_but_not_each_combination():
    chosen = sample("test_a", ["size", "colour"], size=[1, 2, 3], colour=["red", "blue"], batches=["one", "two"])
    assert len(chosen) == 3
    assert [set(column) for column in zip(*chosen, strict=True)] == [{1, 2, 3}, {"red", "blue"}, {"one", "two"}]


def test_the_lines_of_one_table_are_all_run():
    assert len(sample("test_a", ["size, colour"], size=[1, 2, 3], colour=["red", "blue"])) == 6


def test_tests_take_turns_with_an_alternating_parameter():
    chosen = [sample(f"test_{number}", [], batches=["one", "two"]) for number in range(20)]
    assert set(map(tuple, chosen)) == {(("one",),), (("two",),)}
