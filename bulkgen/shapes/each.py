"""`[each]` and `samples`: a row becomes one for each combination of values."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from bulkgen.errors import RowError
from bulkgen.inputs.cells import json_value, plain, printed
from bulkgen.job.agreement import MOST_COMBINATIONS
from bulkgen.prompts.render import Source
from bulkgen.prompts.request import digest
from bulkgen.prompts.row_view import RowView
from bulkgen.shapes.expression import Expression
from bulkgen.text import Json, load_json, mend_all, shorten

LONGEST_IN_ID = 40
HASH_DIGITS = 10
# Before the number of a value that a list repeats.
REPEAT_MARK = "~"


class Choice(NamedTuple):
    value: Any
    # What it adds to an id, which does not depend on the order of its list.
    suffix: str


class Fan:
    def __init__(self, dimensions: Mapping[str, Sequence[Any]], source: Source) -> None:
        self.names = list(dimensions)
        self.expressions = {
            name: Expression(f"[each] {name}", given, source)
            for name, given in dimensions.items()
            if isinstance(given, str)
        }
        self._fixed = {name: _choices(given) for name, given in dimensions.items() if name not in self.expressions}

    def combinations(self, row: Json) -> list[tuple[Choice, ...]]:
        """Raises RowError."""
        lists = [self._fixed.get(name) or _choices(self._list_for(name, row)) for name in self.names]
        if (rows := math.prod(map(len, lists))) > MOST_COMBINATIONS:
            raise RowError(f"[each] would make {rows:,} rows of it, and the limit is {MOST_COMBINATIONS:,}")
        return list(product(*lists))

    def _list_for(self, name: str, row: Json) -> list[Any]:
        value = self.expressions[name].value(row)
        if isinstance(value, str) and value.lstrip().startswith("["):  # a table holds a list as JSON text
            with suppress(ValueError):
                value = load_json(str(value))
        if not isinstance(value, list | tuple):
            raise RowError(f"[each] {name} needs a list, and got {shorten(printed(value), 40) or 'nothing'}")
        return [mend_all(plain(json_value(dict(item) if isinstance(item, RowView) else item))) for item in value]


def _choices(values: Sequence[Any]) -> list[Choice]:
    seen: Counter[str] = Counter()
    choices = []
    for value in values:
        seen[name := _name_of(value)] += 1
        choices.append(Choice(value, f"/{name}" if seen[name] == 1 else f"/{name}{REPEAT_MARK}{seen[name]}"))
    return choices


def _name_of(value: Any) -> str:
    text = printed(value)
    is_awkward = len(text) > LONGEST_IN_ID or "/" in text or re.search(rf"{REPEAT_MARK}\d+$", text) or not text.strip()
    return digest(value)[:HASH_DIGITS] if is_awkward or isinstance(value, list | dict) else text
