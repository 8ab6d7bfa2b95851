"""What a run's sending came to."""

from typing import NamedTuple

from bulkgen.money.books import Books
from bulkgen.summary import Stop


class Sent(NamedTuple):
    books: Books
    stop: Stop | None = None
    pace: dict[str, float | str | None] | None = None
    # By name, why each endpoint was retired.
    retired: dict[str, str] | None = None
