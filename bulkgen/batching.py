"""Helps with streams of rows that are too many to hold."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Generic, TypeVar

Item = TypeVar("Item")


def batched(items: Iterable[Item], size: int = 2000) -> Iterator[list[Item]]:
    """From Python 3.12 on, `itertools.batched` does this."""
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


class Counted(Generic[Item]):
    """Passes items on, and knows afterwards how many there were."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items, self.count = items, 0

    def __iter__(self) -> Iterator[Item]:
        for item in self._items:
            self.count += 1
            yield item
