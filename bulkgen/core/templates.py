"""Sandboxed Jinja over a row. A row's text is only ever a value, never a template."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bulkgen.core.cells import BLANK, Blank, printed
from bulkgen.core.columns import Finder, find_column
from bulkgen.core.errors import BulkgenError, JobError, RowError
from bulkgen.core.records import Json
from bulkgen.core.text import json_text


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


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(undefined=jinja2.ChainableUndefined, finalize=printed)
    # A column may well be called `range`, and a random prompt would be paid for on every run.
    environment.globals.clear()
    del environment.filters["random"]
    environment.filters["default"] = environment.filters["d"] = _default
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
            raise JobError(f"{key} is not valid Jinja, at its line {error.lineno}: {error.message}") from None
        self._variables = sorted(variables - {"row"})
        self._uses_row = "row" in variables
        self.finder = Finder([*self._variables, *_names_under_row(tree)])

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
            held = ", ".join(f"{name} = {context[name]!r:.40}" for name in self._variables[:6])
            raise RowError(f"{self.key} cannot be worked out ({error}) with {held or 'this row'}") from error


def _names_under_row(tree: nodes.Template) -> Iterator[str]:
    for node in tree.find_all((nodes.Getitem, nodes.Getattr)):
        if isinstance(node, nodes.Getitem | nodes.Getattr) and getattr(node.node, "name", None) == "row":
            name = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
            if isinstance(name, str) and not (isinstance(node, nodes.Getattr) and hasattr(RowView, name)):
                yield name
