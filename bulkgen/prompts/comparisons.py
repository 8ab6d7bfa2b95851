"""Compares values for templates, so that the result does not depend on how the input spells a number or a date.

Python would say that "1 200" is not 1200, and that "25/11/2024" is later than "2025-01-01". Here a text is read as the
kind of value that it is compared with. If the text has two readings, the result must be the same for both. Otherwise
the row fails.
"""

import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from itertools import product
from typing import Any

import jinja2
from jinja2 import filters, nodes
from jinja2.visitor import NodeTransformer

from bulkgen.errors import RowError
from bulkgen.io.cells import NUMBER, AmbiguousNumber, BooleanCell, NumberCell, format_value
from bulkgen.io.spellings import BOOLEAN_WORDS, read_numbers
from bulkgen.text import shorten

# A template cannot spell these names itself, because they have a space in them.
FACTOR_FILTER = "as factor"
CONDITION_FILTER = "as condition"
TRUTH_TEST = "is true"
YES_TEST = "is yes"
# Each of these filters tests for truth if it has only this many arguments.
SELECTING_FILTERS = {"select": 0, "reject": 0, "selectattr": 1, "rejectattr": 1}
ISO_DATE = re.compile(r"[12]\d{3}-(?:0[1-9]|1[0-2])(?P<day>-\d\d(?:[T ]\d\d:\d\d.*)?)?")
MIDNIGHT = re.compile(r"T00:00(?::00(?:\.0+)?)?Z?$")
OTHER_DATE = re.compile(
    r"(?:\d\d?[-/. ]+(?:\d\d?|[^\W\d]{3,9})[-/., ]+(?:\d\d){1,2}"  # The day or the month's number is first.
    r"|[^\W\d]{3,9}\.? \d\d?,? \d{4}"
    r"|\d{4}[-/.]\d\d?[-/.]\d\d?)"
    r"(?:[ T,]+\d\d?:\d\d.*)?"
)
YEAR_FIRST = re.compile(r"\d{4}(?:(?P<separator>[-/.])\d\d(?:(?P=separator)\d\d(?:[T ]\d\d:[^APap]*)?)?)?")
# This is a spreadsheet's count of days, a date without separators, or a Unix time.
DATE_AS_NUMBER = re.compile(r"(?:\d{5}|\d{8}|\d{10}|\d{13})(?:[.,]\d+)?")
# This looks like a date with a short year too.
VERSION = re.compile(r"\d+\.\d+\.\d\d?")
DIGIT = re.compile(r"\d")
SCALARS = (str, int, float)
EQUALITIES = (operator.eq, operator.ne)
# Jinja's syntax tree names the operators in the first way, and its tests have all these names.
OPERATOR_NAMES = {
    operator.eq: ("eq", "==", "equalto"),
    operator.ne: ("ne", "!="),
    operator.lt: ("lt", "<", "lessthan"),
    operator.le: ("lteq", "<=", "le"),
    operator.gt: ("gt", ">", "greaterthan"),
    operator.ge: ("gteq", ">=", "ge"),
}

Operation = Callable[[Any, Any], Any]


class ComparisonTransformer(NodeTransformer):
    """Routes comparisons, factors and conditions through tests and filters, since the sandbox has no hooks for them."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        lefts = [node.expr, *(operand.expr for operand in node.ops[:-1])]
        return reduce(nodes.And, map(_to_test, lefts, node.ops)).set_lineno(node.lineno)

    def visit_Mul(self, node: nodes.Mul) -> nodes.Node:
        self.generic_visit(node)
        left, right = (
            # A literal such as "0" is meant to be repeated.
            side if isinstance(side, nodes.Const) else nodes.Filter(side, FACTOR_FILTER, [], [], None, None)
            for side in (node.left, node.right)
        )
        return nodes.Mul(left, right).set_lineno(node.lineno)

    def visit_If(self, node: nodes.If | nodes.CondExpr | nodes.For) -> nodes.Node:
        self.generic_visit(node)
        if node.test:
            node.test = _to_condition(node.test)
        return node

    def visit_And(self, node: nodes.And | nodes.Or) -> nodes.Node:
        self.generic_visit(node)
        node.left = _to_condition(node.left)
        return node

    visit_CondExpr = visit_If
    visit_For = visit_If
    visit_Or = visit_And

    def visit_Not(self, node: nodes.Not) -> nodes.Node:
        self.generic_visit(node)
        node.node = _to_condition(node.node)
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if _selects_by_truth(node):
            node.args.append(nodes.Const(TRUTH_TEST, lineno=node.lineno))
        return node


def read_boolean_words(node: nodes.Expr) -> nodes.Expr:
    """Rewrite a condition so that a text such as "no" or "0" is false, as it is when compared with `true`.

    Only the parts whose truth decides the result are rewritten, so `(lang or "en") == "no"` still compares texts.
    Prompts do not get this reading, because the text that they render must never change.
    """
    if isinstance(node, nodes.And | nodes.Or):
        node.left = read_boolean_words(node.left)
        node.right = read_boolean_words(node.right)
        return node
    if isinstance(node, nodes.Not):
        node.node = read_boolean_words(node.node)
        return node
    for part in (node, *node.find_all((nodes.CondExpr, nodes.Filter))):
        if isinstance(part, nodes.CondExpr):
            part.test = read_boolean_words(part.test)
        elif isinstance(part, nodes.Filter) and _selects_by_truth(part):
            part.args.append(nodes.Const(YES_TEST, lineno=part.lineno))
    if isinstance(node, nodes.Compare | nodes.Test):
        return node
    return nodes.Test(node, YES_TEST, [], [], None, None, lineno=node.lineno)


def compare(operation: Operation, left: Any, right: Any) -> Any:
    """Apply a comparison operator. Raise RowError if the result would be a guess."""
    are_texts = isinstance(left, str) and isinstance(right, str)
    if are_texts:
        if operation in EQUALITIES and left[4:5] != "-" and right[4:5] != "-":
            return operation(_as_seen(left), _as_seen(right))  # This is the fast path for texts that are no ISO dates.
    elif isinstance(left, bool) or isinstance(right, bool):
        return operation(_as_boolean(left), _as_boolean(right))
    elif type(left) is type(right) or not (isinstance(left, SCALARS) and isinstance(right, SCALARS)):
        return operation(left, right)

    if _is_date(left) or _is_date(right):
        return _compare_dates(operation, left, right)
    if are_texts and operation in EQUALITIES:
        return operation(_as_seen(left), _as_seen(right))  # Codes such as "007" and "7" are different.
    left_readings = _readings(left)
    right_readings = _readings(right)
    results = {operation(*pair) for pair in product(left_readings, right_readings)}
    if len(results) > 1:
        raise _ambiguity_error(left if len(left_readings) > 1 else right)
    if results:
        return results.pop()
    text, number = (left, right) if isinstance(left, str) else (right, left)
    if type(text) is str and not are_texts:
        has_number = any(number in read_numbers(word) for word in text.split())
        if has_number or operation not in EQUALITIES:
            raise _not_a_number_error(text)
    return operation(left, right)


def _to_test(left: nodes.Expr, operand: nodes.Operand) -> nodes.Expr:
    right = operand.expr
    literals = (side.value for side in (left, right) if isinstance(side, nodes.Const))
    has_quoted_number = any(isinstance(value, str) and NUMBER.fullmatch(value) for value in literals)
    if has_quoted_number and operand.op.startswith(("lt", "gt")):
        return nodes.Compare(left, [operand])  # The quotes ask for the order of text, as in postcode < "2".
    test = nodes.Test(left, operand.op.removeprefix("not"), [right], [], None, None)
    return nodes.Not(test) if operand.op == "notin" else test


def _to_condition(node: nodes.Node) -> nodes.Expr:
    if isinstance(node, nodes.Test | nodes.Not):
        return node
    return nodes.Filter(node, CONDITION_FILTER, [], [], None, None, lineno=node.lineno)


def _selects_by_truth(node: nodes.Filter) -> bool:
    return SELECTING_FILTERS.get(node.name) == len(node.args) and not node.dyn_args


def _is_true(value: Any) -> bool:
    return bool(_as_condition(value))


def _is_yes(value: Any) -> bool:
    """Return whether a value counts as true in `where`. A filter's lazy result is true if it has an item."""
    return bool(list(value) if isinstance(value, Iterator) else _as_boolean(value))


def _is_in(value: Any, seq: Any) -> bool:
    if type(value) is str and type(seq) is str:
        return _normalize_text(value) in _normalize_text(seq)
    if not isinstance(seq, list | tuple | Iterator):
        return value in seq
    items = list(seq)
    if type(value) is str and value in items:
        return True
    return any(compare(operator.eq, value, item) for item in items)


def _as_seen(text: str) -> str:
    """Return a text without the differences that a reader would not notice. A typed cell keeps its own equality."""
    return _normalize_text(text).strip(" ") or text if type(text) is str else text


def _normalize_text(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def _as_boolean(value: Any) -> Any:
    return BOOLEAN_WORDS.get(value.strip().lower(), value) if type(value) is str else value


def _as_condition(value: Any) -> Any:
    """Return a text that spells false as a CSV file would give it, and any other value unchanged."""
    return BooleanCell("false") if type(value) is str and len(value) == 5 and value.lower() == "false" else value


def _as_sort_key(value: Any, case_sensitive: bool) -> Any:
    """Return a key that orders a text by the number that it spells, as a cell of a CSV file is ordered."""
    if type(value) is str and NUMBER.fullmatch(value):
        return NumberCell(value)
    return value.lower() if isinstance(value, str) and not case_sensitive else value


def _as_factor(value: Any) -> Any:
    """Return the number that a text spells, because Python would repeat the text."""
    if type(value) is not str or not DIGIT.search(value):
        return value
    readings = _readings(value)
    if len(readings) != 1:
        raise _ambiguity_error(value) if readings else _not_a_number_error(value)
    return readings[0]


def _readings(value: Any) -> tuple[int | float, ...]:
    """Return each number that a value could be."""
    if type(value) is NumberCell:
        return (value.number,)
    if isinstance(value, str):
        return read_numbers(value, dot_may_group=type(value) is AmbiguousNumber)
    return (value,) if isinstance(value, int | float) else ()


def _ambiguity_error(text: str) -> RowError:
    numbers = " or ".join(map(format_value, _readings(text)))
    return RowError(f"{text.strip()} could be {numbers}. Write it in the input as a plain number")


def _not_a_number_error(text: str) -> RowError:
    return RowError(f'"{shorten(text, 40)}" is used as a number, so it must be a plain one, such as 12.5')


def _is_date(value: Any) -> bool:
    text = value.strip() if isinstance(value, str) else ""
    return bool(ISO_DATE.fullmatch(text) or (OTHER_DATE.fullmatch(text) and not VERSION.fullmatch(text)))


def _compare_dates(operation: Operation, left: Any, right: Any) -> Any:
    """Compare a date with any text or number. Only ISO 8601 has the same order as text and as a date."""
    texts = [format_value(value).strip() for value in (left, right)]
    iso_dates = [match for match in map(ISO_DATE.fullmatch, texts) if match]
    if len(iso_dates) == 2:
        return operation(*(MIDNIGHT.sub("", text.replace(" ", "T", 1)) for text in texts))
    others = [text for text in texts if not ISO_DATE.fullmatch(text)]
    if operation in EQUALITIES:
        has_whole_date = any(match["day"] for match in iso_dates)
        is_guess = has_whole_date and any(form.fullmatch(others[0]) for form in (OTHER_DATE, DATE_AS_NUMBER))
    else:
        is_guess = all(map(DIGIT.search, others)) and not _sort_as_dates(*texts)
    if is_guess:
        first, second = (shorten(text, 40) for text in texts)
        raise RowError(f"{first} cannot be compared with {second}. Write both dates as YYYY-MM-DD")
    return operation(left, right)


def _sort_as_dates(left: str, right: str) -> bool:
    """Return whether two texts are a year, a month or a day in the same form, with the year first."""
    matches = list(map(YEAR_FIRST.fullmatch, (left, right)))
    return all(matches) and len({match["separator"] for match in matches if match} - {None}) == 1


def _find_extreme(
    environment: jinja2.Environment,
    value: Iterable[Any],
    case_sensitive: bool = False,
    attribute: str | int | None = None,
    *,
    operation: Operation,
) -> Any:
    """Provide the `min` and `max` filters, which compare texts as numbers if they all are numbers."""
    items = list(value)
    keys = items if attribute is None else [environment.getitem(item, attribute) for item in items]
    if not items:
        return environment.undefined("The sequence is empty.")
    if not all(map(_readings, keys)):
        get_key = filters.make_attrgetter(environment, attribute, partial(_as_sort_key, case_sensitive=case_sensitive))
        return min(items, key=get_key) if operation is operator.lt else max(items, key=get_key)
    best = 0
    for index in range(1, len(keys)):
        if str(keys[index]) != str(keys[best]) and compare(operation, keys[index], keys[best]):
            best = index
    return items[best]


@jinja2.pass_environment
def _sort(
    environment: jinja2.Environment,
    value: Iterable[Any],
    reverse: bool = False,
    case_sensitive: bool = False,
    attribute: str | int | None = None,
) -> list[Any]:
    as_key = partial(_as_sort_key, case_sensitive=case_sensitive)
    return sorted(value, key=filters.make_multi_attrgetter(environment, attribute, as_key), reverse=reverse)


FILTERS: dict[str, Callable[..., Any]] = {
    CONDITION_FILTER: _as_condition,
    "sort": _sort,
    FACTOR_FILTER: _as_factor,
    "min": jinja2.pass_environment(partial(_find_extreme, operation=operator.lt)),
    "max": jinja2.pass_environment(partial(_find_extreme, operation=operator.gt)),
}
TESTS: dict[str, Callable[..., Any]] = {
    TRUTH_TEST: _is_true,
    YES_TEST: _is_yes,
    "in": _is_in,
    **{name: partial(compare, operation) for operation, names in OPERATOR_NAMES.items() for name in names},
}
