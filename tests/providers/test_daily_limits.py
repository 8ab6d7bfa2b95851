"""A limit that ends at midnight stops the run as a quota, whatever the row says."""

import pytest

from bulkgen.providers.errors import classify_error

SPENT = "This key reached its daily spending limit."


@pytest.mark.parametrize(
    ("error", "row", "stop_reason"),
    [
        ({"message": SPENT}, "", "quota"),
        ({"message": SPENT}, "Explain a card's daily spending limit.", "quota"),
        ({"message": SPENT, "type": "rate_limit_error"}, "A daily moisturiser", "quota"),
        ({"message": "No free-model requests remain. Try again tomorrow."}, "try again tomorrow", "quota"),
        ({"message": "The monthly spending limit is reached."}, "", "credit"),
        ({"message": "At most 60 requests per minute."}, "daily", None),
        ({"message": "Too busy for 'daily spending limit'.", "code": 429}, "daily spending limit", None),
    ],
)
def test_the_words_of_a_429_tell_a_daily_limit_from_the_others(error, row, stop_reason):
    failure = classify_error(429, error, row.encode(), has_retry_after=False, should_retry=None)
    assert failure.stop_reason == stop_reason
