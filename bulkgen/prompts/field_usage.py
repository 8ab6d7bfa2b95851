"""Finds the fields that a template prints, and tracks whether any row has a value for them.

A misspelled nested name such as `size.mm` renders as nothing, so without this it would go unnoticed in every prompt.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes

from bulkgen.errors import RowError
from bulkgen.io.chunks import RowChunk
from bulkgen.io.columns import normalize_name
from bulkgen.prompts.filters import is_missing

# A segment of a path is a key, an index, or ALL_ITEMS for the items of a list that a loop goes through.
PathSegment = str | int | None
ALL_ITEMS = None


class FieldPath(NamedTuple):
    """A column, or a value nested in one, such as `parts[].metal`."""

    column: str
    segments: tuple[PathSegment, ...] = ()

    @property
    def last_segment(self) -> PathSegment:
        return self.segments[-1] if self.segments else self.column

    def child(self, segment: PathSegment) -> "FieldPath":
        return FieldPath(self.column, (*self.segments, segment))

    def __str__(self) -> str:
        return self.column + "".join(map(_format_segment, self.segments))


class PrintedField(NamedTuple):
    """A field that a template prints."""

    path: FieldPath
    is_unfiltered: bool


class FieldUsage:
    """Tracks which of a template's printed fields are missing or blank in every row.

    It inspects the input and not the rendered prompts, because a rerun renders only some rows. It stops looking for a
    field once a row has a value for it, which is nearly always the first row.
    """

    def __init__(self, fields: list[PrintedField], sandbox: jinja2.Environment, convert: Callable[[Any], Any]) -> None:
        self._sandbox = sandbox
        self._convert = convert
        self._empty_paths = list(dict.fromkeys(field.path for field in fields))
        self._unfiltered_paths = {field.path for field in fields if field.is_unfiltered}
        # If every list that a loop goes through is empty, a field of its items is never looked up, and is not reported.
        self._looked_up_paths: set[FieldPath] = set()
        self._defined_paths: set[FieldPath] = set()

    def observe(self, chunk: RowChunk) -> None:
        """Take the rows of a chunk into account."""
        self._empty_paths = [path for path in self._empty_paths if not self._find_value(path, chunk)]

    @property
    def absent_fields(self) -> list[str]:
        """The nested fields that are printed without a filter, and that no row has."""
        return [str(path) for path in self._empty_paths if self._is_absent(path)]

    @property
    def blank_fields(self) -> list[str]:
        """The other fields for which no row has a value."""
        return [str(path) for path in self._empty_paths if path in self._looked_up_paths and not self._is_absent(path)]

    def _is_absent(self, path: FieldPath) -> bool:
        return path in self._looked_up_paths and path in self._unfiltered_paths and path not in self._defined_paths

    def _find_value(self, path: FieldPath, chunk: RowChunk) -> bool:
        """Return whether a row of the chunk has a value at the path, and record what the rows before it have there."""
        wanted = normalize_name(path.column)
        cells = (cell for name in chunk.column_names if normalize_name(name) == wanted for cell in chunk.column(name))
        for cell in cells:
            try:
                values = self._values_at(path.segments, self._convert(cell))
            except RowError:  # The cell has a value that cannot be read, which its own row reports.
                return True
            for value in values:
                is_blank = is_missing(value) or (isinstance(value, str) and not value.strip())
                if not is_blank:
                    return True
                self._looked_up_paths.add(path)
                if not isinstance(value, jinja2.Undefined):
                    self._defined_paths.add(path)
        return False

    def _values_at(self, segments: tuple[PathSegment, ...], root: Any) -> list[Any]:
        values = [root]
        for segment in segments:
            if segment is ALL_ITEMS:
                values = [item for value in values if isinstance(value, list | dict) for item in value]
            else:
                values = [self._sandbox.getitem(value, segment) for value in values]
        return values


def find_printed_fields(tree: nodes.Template, variables: Iterable[str]) -> list[PrintedField]:
    """Return the fields of `variables` that a template prints.

    A field is left out if it has a `default`, or is inside an `if` that tests it, because the template then expects
    that it may be missing.
    """
    loop_targets = {id(loop.target) for loop in tree.find_all(nodes.For)}
    reassigned = {
        node.name for node in tree.find_all(nodes.Name) if node.ctx != "load" and id(node) not in loop_targets
    }
    scope = {name: FieldPath(name) for name in variables if name not in reassigned}
    return list(dict.fromkeys(_walk(tree, scope, tested=frozenset())))


def find_read_fields(tree: nodes.Template, variables: Iterable[str]) -> list[FieldPath]:
    """Return the fields of `variables` that an expression reads, except those that it expects may be missing."""
    scope = {name: FieldPath(name) for name in variables}
    optional_nodes = [
        node.node
        for node in tree.find_all((nodes.Filter, nodes.Test))
        if isinstance(node, nodes.Filter | nodes.Test) and node.name in ("default", "d", "defined", "undefined")
    ]
    optional = {_resolve_path(node, scope) for node in optional_nodes if node}
    return [path for path in dict.fromkeys(_walk_expression(tree, scope)) if path not in optional]


def _walk_expression(node: nodes.Node, scope: dict[str, FieldPath]) -> Iterator[FieldPath]:
    if path := _resolve_path(node, scope):
        yield path
        return
    for child in node.iter_child_nodes():
        # A method, as in `text.split()`, is not a field.
        is_method = isinstance(node, nodes.Call) and child is node.node
        yield from _walk_expression(child.node if is_method and isinstance(child, nodes.Getattr) else child, scope)


def _walk(node: nodes.Node, scope: dict[str, FieldPath], tested: frozenset[PathSegment]) -> Iterator[PrintedField]:
    """Yield the fields that are printed under a node. `tested` holds the names in the conditions around it."""
    if isinstance(node, nodes.Output):
        for expression in node.nodes:
            path = _resolve_path(_strip_filters(expression), scope)
            if path and path.last_segment not in tested:
                yield PrintedField(path, is_unfiltered=not isinstance(expression, nodes.Filter))
        return
    if isinstance(node, nodes.If | nodes.For) and node.test:
        tested |= _collect_names(node.test)
    if isinstance(node, nodes.For):
        iterable_path = _resolve_path(node.iter, scope)
        loop_variables = _collect_names(node.target)
        scope = {name: path for name, path in scope.items() if name not in loop_variables}
        if iterable_path and isinstance(node.target, nodes.Name):
            scope[node.target.name] = iterable_path.child(ALL_ITEMS)
    for child in node.iter_child_nodes():
        yield from _walk(child, scope, tested)


def _strip_filters(node: nodes.Node) -> nodes.Node:
    """Return the expression that a chain of filters is applied to, stopping at a `default`."""
    while isinstance(node, nodes.Filter) and node.node and node.name not in ("default", "d"):
        node = node.node
    return node


def _resolve_path(node: nodes.Node, scope: dict[str, FieldPath]) -> FieldPath | None:
    """Return the field that an expression refers to, or None if it is not a fixed path into the row."""
    if isinstance(node, nodes.Name):
        return None if node.name == "row" else scope.get(node.name)
    if not isinstance(node, nodes.Getattr | nodes.Getitem):
        return None
    segment = node.attr if isinstance(node, nodes.Getattr) else _constant_value(node.arg)
    if segment is None:
        return None
    if isinstance(node.node, nodes.Name) and node.node.name == "row":
        is_input_row = scope.get("row") == FieldPath("row")
        return FieldPath(segment) if is_input_row and isinstance(segment, str) else None
    parent = _resolve_path(node.node, scope)
    return parent.child(segment) if parent else None


def _constant_value(node: nodes.Node) -> str | int | None:
    """Return the value of a string or integer literal, or None for any other expression."""
    if isinstance(node, nodes.Neg):
        operand = _constant_value(node.node)
        return -operand if isinstance(operand, int) else None
    if isinstance(node, nodes.Const) and isinstance(node.value, str | int):
        return node.value
    return None


def _collect_names(node: nodes.Node) -> frozenset[PathSegment]:
    """Return the variables, attributes and constants in an expression."""
    name: PathSegment
    if isinstance(node, nodes.Name):
        name = node.name
    elif isinstance(node, nodes.Getattr):
        name = node.attr
    else:
        name = _constant_value(node)
    names: frozenset[PathSegment] = frozenset() if name is None else frozenset({name})
    return names.union(*map(_collect_names, node.iter_child_nodes()))


def _format_segment(segment: PathSegment) -> str:
    if segment is ALL_ITEMS:
        return "[]"
    return f".{segment}" if isinstance(segment, str) else f"[{segment}]"
