"""Sandboxed Jinja over a row. A row's text is only ever a value, never a template."""

from collections.abc import Callable, Iterator
from typing import Any

import jinja2
from jinja2 import meta, nodes

from bulkgen.errors import BulkgenError, JobError, RowError
from bulkgen.inputs.cells import BLANK, printed
from bulkgen.inputs.columns import Finder
from bulkgen.prompts.allowance import Allowance, require_room
from bulkgen.prompts.printed_names import Sightings, printed_in
from bulkgen.prompts.row_view import RowView
from bulkgen.prompts.sandbox import Sandbox
from bulkgen.text import Json

MOST_VALUES_QUOTED = 6


class Template:
    """The text of one job key, compiled. `convert` turns a row's raw value into the one that templates see."""

    def __init__(
        self,
        key: str,
        source: str,
        convert: Callable[[Any], Any],
        heed_stops: Callable[[], None] = lambda: None,
        *,
        is_test: bool = False,
    ) -> None:
        self.key, self._convert = key, convert
        self._allowance = Allowance(key, heed_stops)
        sandbox = Sandbox(self._allowance)
        try:
            if is_test:
                source = source.strip().removeprefix("{{").removesuffix("}}")
                sandbox.compile_expression(source)
                source = f"{{% if {source} %}}true{{% endif %}}"
            tree = sandbox.parse(source)
            variables = meta.find_undeclared_variables(tree)
            self._template = sandbox.metered(source)
        except jinja2.TemplateSyntaxError as error:
            hint = (
                "Compare with ==, as in stock == 0"
                if is_test
                else 'Write a column as {{ pot_size }} or {{ row["Pot size"] }}'
            )
            raise JobError(f"{key} is not valid Jinja, at its line {error.lineno} ({error.message}). {hint}.") from None
        except (RecursionError, SyntaxError):  # Python's own limits, on the code that Jinja makes
            raise JobError(f"{key} is nested too deeply. Make it simpler.") from None
        self._variables = sorted(variables - {"row"})
        self._uses_row, self.is_fixed = "row" in variables, not variables
        under_row = list(_names_under_row(tree))
        self.finder = Finder([*self._variables, *under_row])
        # It uses `row` in some other way than to name a column outright.
        self.reads_any_column = sum(map(_is_row, tree.find_all(nodes.Name))) > len(under_row)
        self.sightings = Sightings(printed_in(tree, variables), sandbox, convert)
        self._pieces = _plain_pieces(tree, self._variables)

    def render(self, row: Json) -> str:
        columns = self.finder.columns(row)
        context = {name: self._convert(row[columns[name]]) if name in columns else BLANK for name in self._variables}
        if self._pieces is not None:
            texts = [each if isinstance(each, str) else printed(context[each.name]) for each in self._pieces]
            require_room(sum(map(len, texts)))
            return "".join(texts)
        if self._uses_row:
            context["row"] = RowView(row, self._convert)
        self._allowance.start_row()
        try:
            # `render` would copy the context twice, and rewrite a traceback that nobody sees.
            return "".join(self._template.root_render_func(self._template.new_context(context, shared=True)))
        except (BulkgenError, RowError):
            raise
        except Exception as error:  # a template can raise whatever its filters and methods do
            held = ", ".join(f"{name} = {context[name]!r:.40}" for name in self._variables[:MOST_VALUES_QUOTED])
            raise RowError(f"{self.key} cannot be worked out ({error}) with {held or 'this row'}") from error


def _plain_pieces(tree: nodes.Template, variables: list[str]) -> list[str | nodes.Name] | None:
    """The pieces of a template that is only text and columns, which needs no Jinja to render. None for any other."""
    pieces: list[str | nodes.Name] = []
    for statement in tree.body:
        if not isinstance(statement, nodes.Output):
            return None
        for node in statement.nodes:
            if isinstance(node, nodes.TemplateData):
                pieces.append(node.data)
            elif isinstance(node, nodes.Name) and node.name in variables:
                pieces.append(node)
            else:
                return None
    return pieces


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
