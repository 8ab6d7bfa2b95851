"""Replacements for some of Jinja's filters and tests.

They make a template give the same text whether a value comes from a typed format or from a text cell, and they keep
results within the size limit. Templates can pass arguments by name, so the parameters keep Jinja's names.
"""

import json
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from typing import Any

import jinja2
from jinja2 import filters
from jinja2.utils import htmlsafe_json_dumps

from bulkgen.io.cells import Blank, BooleanCell, NumberCell, format_value, to_json_value
from bulkgen.io.columns import RowView
from bulkgen.prompts.limits import check_size, estimate_size


def is_missing(value: object) -> bool:
    return value is None or isinstance(value, Blank | jinja2.Undefined)


def render_value(value: object) -> str:
    """Return the text that a template prints for a value.

    A generator is printed as a list and a method is an error. Python would print a memory address for either, which
    would make a new request on every run.
    """
    if isinstance(value, (str, int, float)):
        return format_value(value)
    if isinstance(value, Iterator):
        value = list(value)
    if isinstance(value, list | tuple | dict):
        check_size(estimate_size(value))
        value = to_json_value(value)
    elif callable(value) and not isinstance(value, jinja2.Undefined):
        raise TypeError("it prints a method. Call it with (), or use a filter")
    return format_value(value)


def _default(value: object, default_value: object = "", boolean: bool = False) -> object:
    return default_value if is_missing(value) or (boolean and not value) else value


@jinja2.pass_environment
def _join(environment: jinja2.Environment, items: Iterable[Any], d: str = "", attribute: str | None = None) -> str:
    texts = []
    size = 0
    for item in items:
        text = render_value(item if attribute is None else environment.getitem(item, attribute))
        texts.append(text)
        size += len(text) + len(d)
        check_size(size)
    return d.join(texts)


@jinja2.pass_context
def _map(context: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    size = 0
    for item in filters.sync_do_map(context, *args, **kwargs):
        size += estimate_size(item)
        check_size(size)
        yield item


def _float(value: Any, default: float | None = None) -> float:
    """Convert a value to a float. Text that is not a number is an error, where Jinja would silently return 0."""
    try:
        return float(value)
    except (TypeError, ValueError, jinja2.UndefinedError):
        if default is None and not is_missing(value):
            raise ValueError(f"{value!r:.40} is not a plain number") from None
        return default or 0.0


def _int(value: Any, default: int | None = None) -> int:
    return int(value if isinstance(value, int | NumberCell) else _float(value, default))


def _lower(value: Any) -> str:
    return filters.do_lower(str(value) if isinstance(value, NumberCell) else value)


def _indent(text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    return filters.do_indent(text, int(width) if isinstance(width, NumberCell) else width, first, blank)


class JsonPrinter:
    """Provides the `tojson` filter, which leaves characters as they are, because escapes cost tokens and read badly.

    With `escapes`, it escapes everything but ASCII, and also HTML's special characters, as Jinja's own filter does.
    """

    def __init__(self) -> None:
        self.escapes = False
        # Whether a text has been printed that `escapes` would have changed. The caller resets this.
        self.has_unescaped_text = False

    def tojson(self, value: Any, indent: int | None = None) -> str:
        value = _to_json_value(value)
        indent = int(indent) if isinstance(indent, NumberCell) else indent
        if self.escapes:
            return htmlsafe_json_dumps(value, sort_keys=True, indent=indent)
        text = json.dumps(value, ensure_ascii=False, sort_keys=True, indent=indent)
        if not text.isascii() or any(character in text for character in "<>&'\x7f"):
            self.has_unescaped_text = True
        return text


def _to_json_value(value: Any) -> Any:
    if isinstance(value, RowView):
        return {name: None if is_missing(cell) else _to_json_value(cell) for name, cell in value.items()}
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator | KeysView | ValuesView | ItemsView):
        return list(map(_to_json_value, value))
    return None if isinstance(value, jinja2.Undefined) else to_json_value(value)


def _as_number(value: Any) -> Any:
    """Return a value as a number, or None if it is not one. The cell "2.0" is an integer, as in every other format."""
    if isinstance(value, NumberCell):
        return int(value) if value.number % 1 == 0 else value.number
    return value if type(value) in (int, float) else None


def _as_bool(value: Any) -> bool | None:
    """Return a value as a bool, or None if it is not one."""
    return bool(value) if isinstance(value, bool | BooleanCell) else None


FILTERS: dict[str, Callable[..., Any]] = {
    "d": _default,
    "default": _default,
    "float": _float,
    "indent": _indent,
    "int": _int,
    "join": _join,
    "lower": _lower,
    "map": _map,
}
TESTS: dict[str, Callable[..., bool]] = {
    "boolean": lambda value: _as_bool(value) is not None,
    "defined": lambda value: not is_missing(value),
    "false": lambda value: _as_bool(value) is False,
    "float": lambda value: isinstance(_as_number(value), float),
    "integer": lambda value: isinstance(_as_number(value), int),
    "none": is_missing,
    "number": lambda value: isinstance(value, int | float | NumberCell),
    "true": lambda value: _as_bool(value) is True,
    "undefined": is_missing,
}
