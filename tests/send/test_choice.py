"""The choice of an endpoint."""

import re

import pytest

from bulkgen.send.endpoints import Standing, choose


def standings(*states):
    """A word for each, with its number in flight after it."""
    parsed = [re.fullmatch(r"([a-z ]*)(\d*)", state).groups() for state in states]
    return [
        Standing(at, "retired" not in words, "resting" in words, "standby" in words, int(n or 0))
        for at, (words, n) in enumerate(parsed)
    ]


@pytest.mark.parametrize(
    "states, wants, places",
    [
        (("5", "2", "standby"), {}, [1, 0]),
        (("5", "resting", "standby"), {}, [1, 0]),
        (("retired", "resting", "standby"), {}, [1, 2]),
        (("retired", "standby"), {"stays_at": 0}, [1]),
        (("0", "9"), {"stays_at": 1}, [1]),
        (("0", "standby"), {"stays_at": 1}, [1]),
        (("9", "resting"), {"stays_at": 1}, [0]),
        (("0", "9", "resting"), {"avoids": 0}, [1]),
        (("0", "standby"), {"avoids": 0}, [0]),
        (("resting", "resting"), {"avoids": 0}, [0, 1]),
        (("retired",), {}, []),
    ],
)
def test_choose(states, wants, places):
    assert choose(standings(*states), **wants) == places
