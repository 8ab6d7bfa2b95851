"""The filters and tests that differ from Jinja's own, so that they treat a value alike in every format."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jinja2
from jinja2 import filters

from bulkgen.io.cells import Blank, Numeral, Truth, json_value, printed
from bulkgen.io.columns import RowView
from bulkgen.prompts.limits import require_room, size_of


def is_missing(value: object) -> bool:
    return value is None or isinstance(value, Blank | jinja2.Undefined)


def text_of(value: object) -> str:
    """A method or a generator would print its address, and so be a new request on every run."""
    if isinstance(value, (str, int, float)):
        return printed(value)
    if isinstance(value, Iterator):
        value = list(value)
    if isinstance(value, list | tuple | dict):
        require_room(size_of(value))
        value = json_value(value)
    elif callable(value) and not isinstance(value, jinja2.Undefined):
        raise TypeError("it prints a method. Call it with (), or use a filter")
    return printed(value)


def _default(value: object, default_value: object = "", boolean: bool = False) -> object:
    return default_value if is_missing(value) or (boolean and not value) else value


@jinja2.pass_environment
def _join(environment: jinja2.Environment, items: Iterable[Any], d: str = "", attribute: str | None = None) -> str:
    texts, size = [], 0
    for item in items:
        texts.append(text := text_of(item if attribute is None else environment.getitem(item, attribute)))
        require_room(size := size + len(text) + len(d))
    return d.join(texts)


@jinja2.pass_context
def _map(context: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    size = 0
    for item in filters.sync_do_map(context, *args, **kwargs):
        require_room(size := size + size_of(item))
        yield item


def _float(value: Any, default: float | None = None) -> float:
    """Jinja's own filter makes 0 of whatever it cannot read."""
    try:
        return float(value)
    except (TypeError, ValueError, jinja2.UndefinedError):
        if default is None and not is_missing(value):
            raise ValueError(f"{value!r:.40} is not a plain number") from None
        return default or 0.0


def _int(value: Any, default: int | None = None) -> int:
    return int(value if isinstance(value, int | Numeral) else _float(value, default))


def _lower(value: Any) -> str:
    return filters.do_lower(str(value) if isinstance(value, Numeral) else value)


def _indent(text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    return filters.do_indent(text, int(width) if isinstance(width, Numeral) else width, first, blank)


@jinja2.pass_eval_context
def _tojson(context: Any, value: Any, indent: int | None = None) -> str:
    return filters.do_tojson(context, _for_json(value), int(indent) if isinstance(indent, Numeral) else indent)


def _for_json(value: Any) -> Any:
    if isinstance(value, RowView):
        return {name: None if is_missing(cell) else json_value(cell) for name, cell in value.items()}
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    return list(map(_for_json, value)) if isinstance(value, list | tuple | Iterator) else json_value(value)


def _number_in(value: Any) -> Any:
    """None for what is no number. 2.0 is whole, as it is once read from any format."""
    if isinstance(value, Numeral):
        return int(value) if value.number % 1 == 0 else value.number
    return value if type(value) in (int, float) else None


def _truth_in(value: Any) -> bool | None:
    return bool(value) if isinstance(value, bool | Truth) else None


FILTERS: dict[str, Callable[..., Any]] = {
    "d": _default,
    "default": _default,
    "float": _float,
    "indent": _indent,
    "int": _int,
    "join": _join,
    "lower": _lower,
    "map": _map,
    "tojson": _tojson,
}
TESTS: dict[str, Callable[..., bool]] = {
    "boolean": lambda value: _truth_in(value) is not None,
    "defined": lambda value: not is_missing(value),
    "false": lambda value: _truth_in(value) is False,
    "float": lambda value: isinstance(_number_in(value), float),
    "integer": lambda value: isinstance(_number_in(value), int),
    "none": is_missing,
    "number": lambda value: isinstance(value, int | float | Numeral),
    "true": lambda value: _truth_in(value) is True,
    "undefined": is_missing,
}
