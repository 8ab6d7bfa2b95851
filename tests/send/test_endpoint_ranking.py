"""Tests the order in which endpoints are offered a request."""

import pytest

from bulkgen.send.endpoints import EndpointState, rank_endpoints


def make_state(index, description):
    """Build an endpoint's state from a condition such as "down", or from its number of requests in flight."""
    return EndpointState(
        index,
        is_usable=description != "retired",
        is_down=description == "down",
        is_standby=description == "standby",
        in_flight=int(description) if description.isdigit() else 0,
    )


@pytest.mark.parametrize(
    "descriptions, routing, expected",
    [
        (("5", "2", "standby"), {}, [1, 0]),
        (("5", "down", "standby"), {}, [1, 0]),
        (("retired", "down", "standby"), {}, [1, 2]),
        (("retired", "standby"), {"pinned": 0}, [1]),
        (("0", "9"), {"pinned": 1}, [1]),
        (("0", "standby"), {"pinned": 1}, [1]),
        (("9", "down"), {"pinned": 1}, [0]),
        (("0", "9", "down"), {"avoided": 0}, [1]),
        (("0", "standby"), {"avoided": 0}, [0]),
        (("down", "down"), {"avoided": 0}, [0, 1]),
        (("retired",), {}, []),
    ],
)
def test_endpoints_are_ranked_by_health_load_and_the_history_of_the_row(descriptions, routing, expected):
    states = [make_state(index, description) for index, description in enumerate(descriptions)]
    assert rank_endpoints(states, **routing) == expected
