"""Extends Jinja's sandbox so that a template stays within the limits on time and memory."""

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any, cast

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, markup_join, str_join
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.visitor import NodeTransformer

from bulkgen.io.cells import BLANK, NumberCell
from bulkgen.prompts import comparisons, limits
from bulkgen.prompts.filters import FILTERS, TESTS, JsonPrinter, render_value
from bulkgen.prompts.limits import RenderLimiter, check_size

# Only `_LimitTransformer` can apply these filters, because a template cannot spell a name that has a space in it.
PRINT_FILTER = "limited print"
LOOP_FILTER = "limited loop"
CONCAT_FILTER = "limited concat"
# Jinja adds these keyword arguments to any call that is inside a loop or a block.
JINJA_KEYWORDS = ("_loop_vars", "_block_vars")
# These attributes of `loop` are plain numbers and booleans, so they can skip the sandbox's slow checks.
LOOP_COUNTERS = frozenset(("index", "index0", "revindex", "revindex0", "first", "last", "length"))
# The text inside these statements can be printed more than once for a row.
REPEATING_NODES = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)


class Sandbox(ImmutableSandboxedEnvironment):
    """The Jinja environment of one template. It checks the size of each large result before computing it."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, limiter: RenderLimiter) -> None:
        # The loader has its own cache, and must see every file that a row includes.
        super().__init__(undefined=jinja2.ChainableUndefined, cache_size=0)
        self._limiter = limiter
        self.globals.clear()  # A global such as `range` would hide a column of that name.
        del self.filters["random"]  # A random prompt would be paid for again on every run.
        self.json_printer = JsonPrinter()
        self.filters.update(FILTERS | comparisons.FILTERS, tojson=self.json_printer.tojson, **self._extra_filters())
        self.tests.update(TESTS | comparisons.TESTS)
        for name, estimator in limits.FILTER_SIZE_ESTIMATORS.items():
            self.filters[name] = _with_size_check(self.filters[name], estimator)
        self.filters.update({PRINT_FILTER: self._print, LOOP_FILTER: self._loop, CONCAT_FILTER: _concat})

    def compile_template(self, source: str, *, is_included: bool = False) -> jinja2.Template:
        """Compile a template so that its output and its loops pass through the limiter."""
        return self._compile_tree(self.parse(source), is_included=is_included)

    def compile_condition(self, source: str) -> jinja2.Template:
        """Compile a template that is one assignment, so that it assigns the truth of its expression."""
        tree = self.parse(source)
        for assignment in tree.find_all(nodes.Assign):
            assignment.node = comparisons.read_boolean_words(cast(nodes.Expr, assignment.node))
        return self._compile_tree(tree, is_included=False)

    def _compile_tree(self, tree: nodes.Template, *, is_included: bool) -> jinja2.Template:
        tree = comparisons.ComparisonTransformer().visit(self._transform(tree))
        imports: Any = tree.find_all((nodes.Import, nodes.FromImport))
        for statement in imports:
            statement.with_context = True  # Otherwise a column in an imported macro would print as nothing.
        may_repeat = is_included or any(tree.find_all(REPEATING_NODES))
        return self.from_string(_LimitTransformer(may_repeat).visit(tree).set_environment(self))

    def _extra_filters(self) -> dict[str, Callable[..., Any]]:
        """Return the filters that a subclass adds or replaces."""
        return {}

    def _transform(self, tree: nodes.Template) -> nodes.Template:
        """Let a subclass change a template's syntax tree before it is compiled."""
        return tree

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up `obj.attribute`, preferring data to methods, so that `order.items` is the order's items."""
        if type(obj) is LoopContext and attribute in LOOP_COUNTERS:
            return getattr(obj, attribute)
        if isinstance(obj, Mapping) and attribute in obj:
            return self.getitem(obj, attribute)
        if isinstance(obj, NumberCell) and attribute == "lower":
            obj = str(obj)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Look up `obj[argument]`. A numeric cell also matches a numeric key, and a null value becomes blank."""
        if isinstance(argument, NumberCell) and isinstance(obj, dict) and argument not in obj:
            argument = argument.number
        value = super().getitem(obj, argument)
        return BLANK if value is None else value

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        check_size(limits.estimate_binop_size(operator, left, right))
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._limiter.tick()
        receiver = getattr(function, "__self__", None)
        if isinstance(receiver, str | bytes | int) and function.__name__ in limits.METHOD_SIZE_ESTIMATORS:
            # Measuring a generator would consume it, so it becomes a list first.
            args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)
            user_kwargs = {name: value for name, value in kwargs.items() if name not in JINJA_KEYWORDS}
            _check_result_size(limits.METHOD_SIZE_ESTIMATORS[function.__name__], receiver, *args, **user_kwargs)
        return super().call(context, function, *args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        """Add a size check to `str.format` and `str.format_map`. Return None for any other value."""
        sandboxed_format = super().wrap_str_format(value)
        if sandboxed_format is None:
            return None

        def checked_format(*args: Any, **kwargs: Any) -> str:
            mapping = args[0] if value.__name__ == "format_map" and args else kwargs
            text = _SizeCheckingFormatter(self).vformat(value.__self__, args, mapping)
            if type(value.__self__) is str:
                return text
            return sandboxed_format(*args, **kwargs)  # `Markup` must escape its fields, so it is formatted again.

        return checked_format

    # These filters take the context only because that stops Jinja from evaluating them once, at compile time.

    @jinja2.pass_context
    def _print(self, _: Context, value: Any) -> str:
        needs_no_conversion = type(value) is str and "\r" not in value
        return self._limiter.count_output(value if needs_no_conversion else render_value(value))

    @jinja2.pass_context
    def _loop(self, _: Context, items: Any) -> Any:
        return self._limiter.iterate(items)


class _SizeCheckingFormatter(SandboxedFormatter):
    """Adds up the estimated sizes of a format string's fields, and checks the total before formatting each."""

    _size = 0

    def format_field(self, value: Any, format_spec: str) -> Any:
        self._size += limits.estimate_format_field_size(value, format_spec)
        check_size(self._size)
        return super().format_field(value, format_spec)


class _LimitTransformer(NodeTransformer):
    """Routes printing, loops and the `~` operator through filters, because the sandbox has no hooks for them."""

    def __init__(self, may_repeat: bool) -> None:
        self._may_repeat = may_repeat

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        for index, child in enumerate(node.nodes):
            # Literal text that is printed only once cannot grow, so it need not be counted.
            if self._may_repeat or not isinstance(child, nodes.TemplateData):
                node.nodes[index] = apply_filter(PRINT_FILTER, child)
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = apply_filter(LOOP_FILTER, node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return apply_filter(CONCAT_FILTER, nodes.Tuple(node.nodes, "load", lineno=node.lineno))


def apply_filter(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


@jinja2.pass_context
def _concat(context: Context, operands: tuple[Any, ...]) -> str:
    check_size(limits.estimate_size(operands))
    return markup_join(operands) if context.eval_ctx.autoescape else str_join(operands)


def _with_size_check(filter_function: Callable[..., Any], estimator: Callable[..., int]) -> Callable[..., Any]:
    """Wrap a filter so that the size of its result is checked before it runs."""
    # Jinja passes some filters its context or environment before the value.
    value_index = 1 if hasattr(filter_function, "jinja_pass_arg") else 0

    @wraps(filter_function)
    def checked_filter(*args: Any, **kwargs: Any) -> Any:
        _check_result_size(estimator, *args[value_index:], **kwargs)
        return filter_function(*args, **kwargs)

    return checked_filter


def _check_result_size(estimator: Callable[..., int], /, *args: Any, **kwargs: Any) -> None:
    try:
        size = estimator(*args, **kwargs)
    except TypeError:  # The arguments are wrong, and the operation itself will give a better message.
        return
    check_size(size)
