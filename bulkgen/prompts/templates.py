"""Sandboxed Jinja over a row. A row's text is only ever a value, never a template."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bulkgen.errors import BulkgenError, JobError, RowError
from bulkgen.inputs.cells import BLANK, Blank, Numeral, printed
from bulkgen.inputs.columns import Finder, find_column
from bulkgen.text import Json, json_text

MOST_VALUES_QUOTED = 6


class RowView(Mapping[str, Any]):
    """`row["Pot size (L)"]` in a template, and the row that a check gets."""

    def __init__(self, row: Json, convert: Callable[[Any], Any]) -> None:
        self._row, self._convert = row, convert

    def __getitem__(self, name: str) -> Any:
        column = find_column(name, self._row)
        return self._convert(None if column is None else self._row[column])

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and find_column(name, self._row) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)

    def __str__(self) -> str:
        return json_text({name: printed(value) for name, value in self._row.items()})


def _missing(value: object) -> bool:
    return value is None or isinstance(value, Blank | jinja2.Undefined)


def _default(value: object, default_value: object = "", boolean: bool = False) -> object:
    return default_value if _missing(value) or (boolean and not value) else value


def _text(value: object) -> str:
    """A method or a generator would print its address, and so be a new request on every run."""
    if callable(value) and not isinstance(value, jinja2.Undefined):
        raise TypeError("it prints a method. Call it with (), or use a filter")
    return printed(list(value) if isinstance(value, Iterator) else value)


def _join(items: Iterable[Any], d: str = "", attribute: str | None = None) -> str:
    return d.join(_text(item if attribute is None else ENVIRONMENT.getitem(item, attribute)) for item in items)


def _float(value: Any, default: float | None = None) -> float:
    """Jinja's own filter makes 0 of whatever it cannot read."""
    try:
        return float(value)
    except (TypeError, ValueError, jinja2.UndefinedError):
        if default is None and not _missing(value):
            raise ValueError(f"{value!r:.40} is not a plain number") from None
        return default or 0.0


def _int(value: Any, default: int | None = None) -> int:
    return int(value if isinstance(value, int | Numeral) else _float(value, default))


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Data comes before methods: `order.items` is the order's items."""
        if isinstance(obj, Mapping) and attribute in obj:
            return self.getitem(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(argument, Numeral) and isinstance(obj, dict) and argument not in obj:
            argument = argument.number
        value = super().getitem(obj, argument)
        return BLANK if value is None else value


def _environment() -> jinja2.Environment:
    environment = _Environment(undefined=jinja2.ChainableUndefined, finalize=_text)
    # A column may well be called `range`, and a random prompt would be paid for on every run.
    environment.globals.clear()
    del environment.filters["random"]
    environment.filters.update(default=_default, d=_default, join=_join, float=_float, int=_int)
    environment.tests["number"] = lambda value: isinstance(value, int | float | Numeral)
    environment.tests.update(none=_missing, undefined=_missing, defined=lambda value: not _missing(value))
    return environment


ENVIRONMENT = _environment()


class Template:
    """The text of one job key, compiled. `convert` turns a row's raw value into the one that templates see."""

    def __init__(self, key: str, source: str, convert: Callable[[Any], Any], *, is_test: bool = False) -> None:
        self.key, self._convert = key, convert
        try:
            if is_test:
                source = source.strip().removeprefix("{{").removesuffix("}}")
                ENVIRONMENT.compile_expression(source)
                source = f"{{% if {source} %}}true{{% endif %}}"
            tree = ENVIRONMENT.parse(source)
            variables = meta.find_undeclared_variables(tree)
            self._template = ENVIRONMENT.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            hint = (
                "Compare with ==, as in stock == 0"
                if is_test
                else 'Write a column as {{ pot_size }} or {{ row["Pot size"] }}'
            )
            raise JobError(f"{key} is not valid Jinja, at its line {error.lineno} ({error.message}). {hint}.") from None
        self._variables = sorted(variables - {"row"})
        self._uses_row, self.is_fixed = "row" in variables, not variables
        under_row = list(_names_under_row(tree))
        self.finder = Finder([*self._variables, *under_row])
        # It uses `row` in some other way than to name a column outright.
        self.reads_any_column = sum(map(_is_row, tree.find_all(nodes.Name))) > len(under_row)

    def render(self, row: Json) -> str:
        columns = self.finder.columns(row)
        context = {name: self._convert(row[columns[name]]) if name in columns else BLANK for name in self._variables}
        if self._uses_row:
            context["row"] = RowView(row, self._convert)
        try:
            return self._template.render(context)
        except BulkgenError:
            raise
        except Exception as error:  # a template can raise whatever its filters and methods do
            held = ", ".join(f"{name} = {context[name]!r:.40}" for name in self._variables[:MOST_VALUES_QUOTED])
            raise RowError(f"{self.key} cannot be worked out ({error}) with {held or 'this row'}") from error


def _names_under_row(tree: nodes.Template) -> Iterator[str]:
    """The columns named as `row.name`, `row["name"]` or `row.get("name")`. With a default, `get` needs no column."""
    for node in tree.find_all((nodes.Getitem, nodes.Getattr)):
        if isinstance(node, nodes.Getattr) and _is_row(node.node) and not hasattr(RowView, node.attr):
            yield node.attr
        elif isinstance(node, nodes.Getitem) and _is_row(node.node) and (name := _literal(node.arg)) is not None:
            yield name
    for call in tree.find_all(nodes.Call):
        method = call.node
        is_get = isinstance(method, nodes.Getattr) and method.attr == "get" and _is_row(method.node)
        if is_get and len(call.args) == 1 and (name := _literal(call.args[0])) is not None:
            yield name


def _is_row(node: nodes.Node) -> bool:
    return getattr(node, "name", None) == "row"


def _literal(node: nodes.Node) -> str | None:
    value = getattr(node, "value", None)
    return value if isinstance(value, str) else None
