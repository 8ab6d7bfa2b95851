"""Renders a template that has HTML tags, so that a model's text cannot add markup to it.

Jinja's autoescaping does the work. On its own it would also escape the input's cells, which hold the shop's markup,
and the tags that the template gives to a filter, as in `replace("\\n", "<br>")`. So these are marked as markup first.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer
from markupsafe import Markup, escape

from bulkgen.prompts.files import TemplateFiles
from bulkgen.prompts.filters import FILTERS, render_value
from bulkgen.prompts.limits import RenderLimiter
from bulkgen.prompts.sandbox import Sandbox, apply_filter

TAG = re.compile(r"</?[A-Za-z][A-Za-z0-9-]*(?:\s[^<>]*)?/?>")
# A literal is markup if it has part of a tag, or an entity.
MARKUP = re.compile(r'</?[A-Za-z]|">|&#?\w+;')
# A template cannot apply this filter itself, because its name has a space in it.
MARKUP_FILTER = "as markup"
# The first argument of these filters and methods is a text to look for, and is not printed.
SEARCHES = ("replace", "split", "rsplit", "partition", "startswith", "endswith", "removeprefix", "removesuffix")
# Only these nodes can be wrapped in a filter, and can give a text.
TEXT_EXPRESSIONS = (
    nodes.Name,
    nodes.Const,
    nodes.Getattr,
    nodes.Getitem,
    nodes.Filter,
    nodes.Call,
    nodes.Concat,
    nodes.BinExpr,
    nodes.CondExpr,
)


def has_html_tags(source: str, files: TemplateFiles) -> bool:
    """Return whether a template, or a file that it names, can print an HTML tag of its own."""
    sources = [source]
    seen_names = set()
    while sources:
        tree = jinja2.Environment().parse(sources.pop())
        if TAG.search(" ".join(_find_printed_literals(tree))):
            return True
        for name in meta.find_referenced_templates(tree):
            if name and name not in seen_names:
                seen_names.add(name)
                sources.append(files.read(name) or "")
    return False


class HtmlSandbox(Sandbox):
    """A sandbox that escapes what is printed, unless it comes from the template, `row` or a table of `[data]`."""

    def __init__(self, limiter: RenderLimiter, table_names: Iterable[str]) -> None:
        super().__init__(limiter)
        self._markup_names = {"row", *table_names}
        self.autoescape = True
        self.json_printer.escapes = True  # JSON in a page must not be able to close its script element.

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        receiver = getattr(function, "__self__", None)
        if isinstance(receiver, str) and function.__name__ == "replace":
            return self.filters["replace"](receiver, *args)
        return super().call(context, function, *args, **kwargs)

    def _extra_filters(self) -> dict[str, Callable[..., Any]]:
        return {MARKUP_FILTER: _as_markup, "join": _join, "replace": _replace}

    def _transform(self, tree: nodes.Template) -> nodes.Template:
        marker = _MarkupMarker(_find_markup_names(tree, self._markup_names))
        marker.generic_visit(tree)
        return tree


class _MarkupMarker(NodeTransformer):
    """Marks the largest expressions that use no variable except `markup_names`."""

    def __init__(self, markup_names: set[str]) -> None:
        self._markup_names = markup_names

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, nodes.Filter) and node.name == "safe":
            return node
        if isinstance(node, nodes.Const):
            is_markup = isinstance(node.value, str) and MARKUP.search(node.value)
            return apply_filter(MARKUP_FILTER, node) if is_markup else node
        if isinstance(node, TEXT_EXPRESSIONS) and _is_markup(node, self._markup_names):
            return apply_filter(MARKUP_FILTER, node)
        return self.generic_visit(node)


def _is_markup(node: nodes.Node, markup_names: set[str]) -> bool:
    """Return whether an expression is made only of literals and of the variables in `markup_names`."""
    if isinstance(node, nodes.Name):
        return node.ctx == "load" and node.name in markup_names
    if isinstance(node, nodes.Filter) and node.node is None:
        return False  # This filter is applied to the text of a block.
    return all(_is_markup(child, markup_names) for child in node.iter_child_nodes())


def _find_markup_names(tree: nodes.Template, given_names: set[str]) -> set[str]:
    """Return the given names, and those that a template only ever sets from them, as in `for line in table`."""
    stored = [node for node in tree.find_all(nodes.Name) if node.ctx != "load"]
    names = given_names - {node.name for node in stored}
    statements: Any = tree.find_all((nodes.Assign, nodes.For))
    for statement in statements:
        value = statement.node if isinstance(statement, nodes.Assign) else statement.iter
        target = statement.target
        is_set_once = isinstance(target, nodes.Name) and sum(node.name == target.name for node in stored) == 1
        # A name that is also a variable of the answer would hold the model's text wherever it has not been set.
        if is_set_once and _is_markup(value, names) and target.name not in meta.find_undeclared_variables(tree):
            names.add(target.name)
    return names


def _find_printed_literals(node: nodes.Node) -> Iterator[str]:
    """Yield a template's own text and its string literals, except those that it only compares or looks for."""
    if isinstance(node, nodes.TemplateData):
        yield node.data
    elif isinstance(node, nodes.Const) and isinstance(node.value, str):
        yield node.value
    elif not isinstance(node, nodes.Compare):
        needle = None
        if isinstance(node, nodes.Filter | nodes.Call) and node.args:
            name = node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", None)
            needle = node.args[0] if name in SEARCHES else None
        for child in node.iter_child_nodes():
            if child is not needle:
                yield from _find_printed_literals(child)


def _as_markup(value: Any) -> Any:
    # A subclass of str is a number, a boolean or a blank, which has no markup and must keep its behaviour.
    return Markup(value) if type(value) is str else value


@jinja2.pass_environment
def _join(environment: jinja2.Environment, items: Iterable[Any], d: str = "", attribute: str | None = None) -> str:
    """Join items, and escape the plain ones if the separator or any other item is markup."""
    values = [item if attribute is None else environment.getitem(item, attribute) for item in items]
    if not any(isinstance(value, Markup) for value in (d, *values)):
        return str(FILTERS["join"](environment, values, d))
    return Markup(FILTERS["join"](environment, (escape(render_value(value)) for value in values), str(escape(d))))


def _replace(s: Any, old: Any, new: Any, count: int | None = None) -> str:
    """Replace a text, and escape the rest if the replacement is markup. Jinja would escape it before searching."""
    text = s if isinstance(s, str) else str(s)
    limit = -1 if count is None else count
    if isinstance(text, Markup):
        return Markup(str(text).replace(str(old), str(escape(new)), limit))
    if isinstance(new, Markup) and old:
        return new.join(text.split(str(old), limit))
    return text.replace(str(old), str(new), limit)
