"""Jinja's sandbox, made to keep a template within its allowance."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, markup_join, str_join
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.visitor import NodeTransformer

from bulkgen.io.cells import BLANK, Numeral
from bulkgen.prompts import limits
from bulkgen.prompts.filters import FILTERS, TESTS, text_of
from bulkgen.prompts.limits import Allowance, require_room

# Filters that only `_Metering` puts in. No template can spell a name with a space.
PRINT, LOOP, CONCAT = "metered print", "metered loop", "metered concat"
# Jinja adds these to a call within a loop or a block.
JINJA_KEYWORDS = ("_loop_vars", "_block_vars")
# Plain numbers and booleans, which are spared the sandbox's slow checks.
LOOP_COUNTERS = frozenset(("index", "index0", "revindex", "revindex0", "first", "last", "length"))


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, allowance: Allowance) -> None:
        super().__init__(undefined=jinja2.ChainableUndefined)
        self._allowance = allowance
        # A column may well be called `range`, and a random prompt would be paid for on every run.
        self.globals.clear()
        del self.filters["random"]
        self.filters.update(FILTERS)
        self.tests.update(TESTS)
        for name, measure in limits.OF_FILTERS.items():
            self.filters[name] = _measured(self.filters[name], measure)
        self.filters.update({PRINT: self._print, LOOP: self._loop, CONCAT: _concat})

    def metered(self, source: str, *, is_included: bool = False) -> jinja2.Template:
        tree = self.parse(source)
        imports: Any = tree.find_all((nodes.Import, nodes.FromImport))
        for statement in imports:
            statement.with_context = True  # or a column in a macro would print as nothing
        may_repeat = is_included or any(tree.find_all((nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)))
        return self.from_string(_Metering(may_repeat).visit(tree).set_environment(self))

    # With the context, Jinja does not work these out once and for all while it compiles.
    @jinja2.pass_context
    def _print(self, _: Context, value: Any) -> str:
        is_ready = type(value) is str and "\r" not in value
        return self._allowance.spend(value if is_ready else text_of(value))

    @jinja2.pass_context
    def _loop(self, _: Context, items: Any) -> Any:
        return self._allowance.stepping(items)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Data comes before methods: `order.items` is the order's items."""
        if type(obj) is LoopContext and attribute in LOOP_COUNTERS:
            return getattr(obj, attribute)
        if isinstance(obj, Mapping) and attribute in obj:
            return self.getitem(obj, attribute)
        return super().getattr(str(obj) if isinstance(obj, Numeral) and attribute == "lower" else obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(argument, Numeral) and isinstance(obj, dict) and argument not in obj:
            argument = argument.number
        value = super().getitem(obj, argument)
        return BLANK if value is None else value

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        require_room(limits.of_operator(operator, left, right))
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._allowance.step()
        owner = getattr(function, "__self__", None)
        if isinstance(owner, str | bytes | int) and (measure := limits.OF_METHODS.get(function.__name__)):
            args = tuple(map(limits.listed, args))
            named = {name: value for name, value in kwargs.items() if name not in JINJA_KEYWORDS}
            _require_room_for(measure, owner, *args, **named)
        return super().call(context, function, *args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        method = super().wrap_str_format(value)
        if method is None:
            return None

        def format_within_room(*args: Any, **kwargs: Any) -> str:
            named = args[0] if value.__name__ == "format_map" and args else kwargs
            text = _MeasuringFormatter(self).vformat(value.__self__, args, named)
            return text if type(value.__self__) is str else method(*args, **kwargs)  # safe markup escapes its fields

        return format_within_room


class _MeasuringFormatter(SandboxedFormatter):
    _size = 0

    def format_field(self, value: Any, format_spec: str) -> Any:
        self._size += limits.of_format_field(value, format_spec)
        require_room(self._size)
        return super().format_field(value, format_spec)


class _Metering(NodeTransformer):
    """Sends what the sandbox has no hook for through filters: printing, loops and `~`."""

    def __init__(self, may_repeat: bool) -> None:
        self._may_repeat = may_repeat

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [
            each if isinstance(each, nodes.TemplateData) and not self._may_repeat else _through(PRINT, each)
            for each in node.nodes
        ]
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through(LOOP, node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _through(CONCAT, nodes.Tuple(node.nodes, "load", lineno=node.lineno))


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


@jinja2.pass_context
def _concat(context: Context, pieces: tuple[Any, ...]) -> str:
    require_room(limits.size_of(pieces))
    return markup_join(pieces) if context.eval_ctx.autoescape else str_join(pieces)


def _measured(apply: Callable[..., Any], measure: Callable[..., int]) -> Callable[..., Any]:
    # Jinja hands some filters its own state before the value.
    value_at = 1 if hasattr(apply, "jinja_pass_arg") else 0

    @wraps(apply)
    def within_room(*args: Any, **kwargs: Any) -> Any:
        _require_room_for(measure, *args[value_at:], **kwargs)
        return apply(*args, **kwargs)

    return within_room


def _require_room_for(measure: Callable[..., int], /, *args: Any, **kwargs: Any) -> None:
    try:
        size = measure(*args, **kwargs)
    except TypeError:  # wrong arguments, which the operation itself will name better
        return
    require_room(size)
