"""Which columns and nested names a template prints, and whether any row has something there."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes

from bulkgen.io.chunks import RowChunk
from bulkgen.io.columns import normalize_name
from bulkgen.prompts.filters import is_missing

# A step to every item of a list, as a loop takes it.
EACH = None
Hop = str | int | None


class FieldPath(NamedTuple):
    """A column, or something within one."""

    column: str
    steps: tuple[Hop, ...] = ()

    def then(self, step: Hop) -> "FieldPath":
        return FieldPath(self.column, (*self.steps, step))

    def __str__(self) -> str:
        spelt = (f".{step}" if isinstance(step, str) else f"[{'' if step is EACH else step}]" for step in self.steps)
        return self.column + "".join(spelt)


class Printed(NamedTuple):
    place: FieldPath
    # With no filter after it.
    is_bare: bool


def printed_in(tree: nodes.Template, variables: Iterable[str]) -> list[Printed]:
    """Not what has a `default`, or lies under an `if` that asks about it: the template expects those to be missing."""
    loop_names = {id(loop.target) for loop in tree.find_all(nodes.For)}
    reused = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load" and id(name) not in loop_names}
    scope = {name: FieldPath(name) for name in variables if name not in reused}
    return list(dict.fromkeys(_printed_under(tree, scope, asked=frozenset())))


def _printed_under(node: nodes.Node, scope: dict[str, FieldPath], asked: frozenset[Hop]) -> Iterator[Printed]:
    if isinstance(node, nodes.Output):
        for each in node.nodes:
            place = _place_of(_unfiltered(each), scope)
            if place and (place.steps[-1] if place.steps else place.column) not in asked:
                yield Printed(place, is_bare=not isinstance(each, nodes.Filter))
        return
    if isinstance(node, nodes.If | nodes.For) and node.test:
        asked |= _words_in(node.test)
    if isinstance(node, nodes.For):
        items = _place_of(node.iter, scope)
        scope = {name: place for name, place in scope.items() if name not in _words_in(node.target)}
        if items and isinstance(node.target, nodes.Name):
            scope[node.target.name] = items.then(EACH)
    for child in node.iter_child_nodes():
        yield from _printed_under(child, scope, asked)


def _unfiltered(node: nodes.Node) -> nodes.Node:
    while isinstance(node, nodes.Filter) and node.node and node.name not in ("default", "d"):
        node = node.node
    return node


def _place_of(node: nodes.Node, scope: dict[str, FieldPath]) -> FieldPath | None:
    if isinstance(node, nodes.Name):
        return None if node.name == "row" else scope.get(node.name)
    if not isinstance(node, nodes.Getattr | nodes.Getitem):
        return None
    step = node.attr if isinstance(node, nodes.Getattr) else _constant(node.arg)
    if step is None:
        return None
    if isinstance(node.node, nodes.Name) and node.node.name == "row":
        return FieldPath(step) if scope.get("row") == FieldPath("row") and isinstance(step, str) else None
    owner = _place_of(node.node, scope)
    return owner.then(step) if owner else None


def _constant(node: nodes.Node) -> Hop:
    if isinstance(node, nodes.Neg) and isinstance(index := _constant(node.node), int):
        return -index
    return node.value if isinstance(node, nodes.Const) and isinstance(node.value, str | int) else None


def _words_in(node: nodes.Node) -> frozenset[Hop]:
    """The names, attributes and constants in an expression."""
    own = node.name if isinstance(node, nodes.Name) else node.attr if isinstance(node, nodes.Getattr) else None
    return frozenset({own, _constant(node)} - {None}).union(*map(_words_in, node.iter_child_nodes()))


class Sightings:
    """Looks at the data and not at what is rendered, since a rerun renders only some rows.

    A name is looked for only until a row has something there, which is nearly always the first.
    """

    def __init__(self, printed: list[Printed], sandbox: jinja2.Environment, convert: Callable[[Any], Any]) -> None:
        self._sandbox, self._convert = sandbox, convert
        self._unfilled = list(dict.fromkeys(each.place for each in printed))
        self._bare = {each.place for each in printed if each.is_bare}
        # A loop over lists that are all empty looks nothing up, and says nothing of the name.
        self._looked_up: set[FieldPath] = set()
        self._present: set[FieldPath] = set()

    def look_at(self, batch: RowChunk) -> None:
        self._unfilled = [place for place in self._unfilled if not self._is_filled(place, batch)]

    @property
    def absent(self) -> list[str]:
        """Nested names that are printed bare, and that no row has."""
        return [str(place) for place in self._unfilled if self._is_absent(place)]

    @property
    def blank(self) -> list[str]:
        """The others that no row has anything in."""
        return [str(place) for place in self._unfilled if place in self._looked_up and not self._is_absent(place)]

    def _is_absent(self, place: FieldPath) -> bool:
        return place in self._looked_up and place in self._bare and place not in self._present

    def _is_filled(self, place: FieldPath, batch: RowChunk) -> bool:
        wanted = normalize_name(place.column)
        cells = (cell for name in batch.names if normalize_name(name) == wanted for cell in batch.column(name))
        for value in (value for cell in cells for value in self._values_at(place.steps, self._convert(cell))):
            if not (is_missing(value) or (isinstance(value, str) and not value.strip())):
                return True
            self._looked_up.add(place)
            if not isinstance(value, jinja2.Undefined):
                self._present.add(place)
        return False

    def _values_at(self, steps: tuple[Hop, ...], start: Any) -> list[Any]:
        values = [start]
        for step in steps:
            if step is EACH:
                values = [item for value in values if isinstance(value, list | dict) for item in value]
            else:
                values = [self._sandbox.getitem(value, step) for value in values]
        return values
