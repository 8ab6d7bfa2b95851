"""Sandboxed Jinja over a row. A row's text is only ever a value, never a template."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import jinja2
from jinja2 import meta, nodes
from msgspec import Struct

from bulkgen.errors import BulkgenError, JobError, RowError
from bulkgen.io.cells import BLANK, printed
from bulkgen.io.columns import ColumnFinder, RowView
from bulkgen.prompts.field_usage import Printed, Sightings, printed_in
from bulkgen.prompts.files import Library
from bulkgen.prompts.filters import is_missing
from bulkgen.prompts.limits import Allowance, require_room
from bulkgen.prompts.sandbox import Sandbox
from bulkgen.records import Json

MAX_VALUES_QUOTED = 6
# The variable that takes an expression's value.
RESULT = "_result"


class _Result(Struct, gc=False):
    text: str
    value: Any


class Template:
    """The text of one job key, compiled. `convert` turns a row's raw value into the one that templates see."""

    def __init__(
        self,
        key: str,
        source: str,
        convert: Callable[[Any], Any],
        check_cancelled: Callable[[], None] = lambda: None,
        library: Library | None = None,
        *,
        is_expression: bool = False,
    ) -> None:
        self.key, self._convert = key, convert
        self._tables = library.tables if library else {}
        self._allowance = Allowance(key, check_cancelled)
        sandbox = self._sandbox = Sandbox(self._allowance)
        self._includes = sandbox.loader = Includes(library, self._note_names_in)
        self.finder = ColumnFinder(())
        self._variables: list[str] = []
        # Names that some part of it sets, and which another may therefore use with no such column.
        self._assigned: set[str] = set()
        self._printed: list[Printed] = []
        self._uses_row = False
        # It uses `row` in some other way than to name a column outright, or a row names a file for it.
        self.reads_any_column = self.includes_by_row = False
        with _explained(key, is_expression):
            if is_expression:
                source = source.strip().removeprefix("{{").removesuffix("}}")
                sandbox.compile_expression(source)
                source = f"{{% set {RESULT} = ({source}) %}}"
            self._template = sandbox.metered(source)
            self._note_names_in(tree := sandbox.parse(source))
        self.is_fixed = not (self._variables or self._uses_row)
        self.sightings = Sightings(self._printed, sandbox, convert)
        self._pieces = _plain_pieces(tree, self._variables)

    def _note_names_in(self, tree: nodes.Template) -> None:
        """For its own text, and for each file that it includes."""
        variables = meta.find_undeclared_variables(tree) - self._tables.keys()
        under_row = list(_names_under_row(tree))
        self._variables = sorted({*self._variables, *variables} - {"row"})
        self.finder.add([*sorted(variables - {"row"}), *under_row], optional=variables & self._assigned)
        self._printed += printed_in(tree, variables - self._assigned)
        self._assigned |= assigned_in(tree)
        self._uses_row |= "row" in variables
        self.includes_by_row |= None in meta.find_referenced_templates(tree)
        self.reads_any_column |= self.includes_by_row or sum(map(_is_row, tree.find_all(nodes.Name))) > len(under_row)
        self._includes.load_named_in(tree, self._sandbox)

    @property
    def names(self) -> list[str]:
        """Those that it uses by themselves, and not under `row`."""
        return self._variables

    @property
    def needed(self) -> list[str]:
        """The names that it prints or asks about, and does not set itself."""
        return [name for name in self._variables if name not in self._assigned]

    def render(self, row: Json, as_row: RowView | None = None) -> str:
        """`as_row` is what it sees under `row`, if not the row that its other names come from."""
        if self._pieces is not None:
            context = self._context(row)
            texts = [each if isinstance(each, str) else printed(context[each.name]) for each in self._pieces]
            require_room(sum(map(len, texts)))
            return "".join(texts)
        known = self._includes.count
        try:
            text = self._run(row, as_row).text
        except RowError:
            if self._includes.count == known:
                raise
        # A file that was read on the way may use columns that the row was not asked for.
        return text if self._includes.count == known else self.render(row, as_row)

    def value(self, row: Json) -> Any:
        """Of an expression."""
        return self._run(row).value

    def value_or_none(self, row: Json) -> Any:
        return None if is_missing(value := self.value(row)) else value

    def _context(self, row: Json) -> Json:
        columns = self.finder.columns(row)
        return {name: self._convert(row[columns[name]]) if name in columns else BLANK for name in self._variables}

    def _run(self, row: Json, as_row: RowView | None = None) -> _Result:
        context = self._context(row)
        if self._uses_row:
            context["row"] = RowView(row, self._convert) if as_row is None else as_row
        self._allowance.start_row()
        try:
            # `render` would copy the context twice, and rewrite a traceback that nobody sees.
            scope = self._template.new_context(context | self._tables if self._tables else context, shared=True)
            text, value = "".join(self._template.root_render_func(scope)), scope.vars.get(RESULT)
            return _Result(text, list(value) if isinstance(value, Iterator) else value)
        except (BulkgenError, RowError):
            raise
        except jinja2.TemplateNotFound as error:
            raise RowError(f'{self.key} includes "{error.name}", and the job\'s folder has no such file') from None
        except Exception as error:  # a template can raise whatever its filters and methods do
            held = ", ".join(f"{name} = {context[name]!r:.40}" for name in list(context)[:MAX_VALUES_QUOTED])
            raise RowError(f"{self.key} cannot be worked out ({error}) with {held or 'this row'}") from error


@contextmanager
def _explained(key: str, is_expression: bool) -> Iterator[None]:
    try:
        yield
    except jinja2.TemplateSyntaxError as error:
        hint = (
            "Compare with ==, as in stock == 0"
            if is_expression
            else 'Write a column as {{ pot_size }} or {{ row["Pot size"] }}'
        )
        raise JobError(
            f"{error.name or key} is not valid Jinja, at its line {error.lineno} ({error.message}). {hint}."
        ) from None
    except jinja2.TemplateNotFound as error:
        raise JobError(f'{key} includes "{error.name}", and the job\'s folder has no such file.') from None
    except RowError as error:
        raise JobError(f"{key}: {error}.") from None
    except (RecursionError, SyntaxError):  # Python's own limits, on the code that Jinja makes
        raise JobError(f"{key} is nested too deeply. Make it simpler.") from None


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


# Gives Jinja the files that a template includes or imports.


class Includes(jinja2.BaseLoader):
    """`on_load` is shown each file once."""

    def __init__(self, library: Library | None, on_load: Callable[[nodes.Template], None]) -> None:
        self._library, self._on_load = library, on_load
        self._loaded: dict[str, jinja2.Template] = {}

    @property
    def count(self) -> int:
        return len(self._loaded)

    def load(self, environment: Any, name: str, globals: MutableMapping[str, Any] | None = None) -> jinja2.Template:
        if (name := str(name)) not in self._loaded:
            if (text := self._library.text_of(name) if self._library else None) is None:
                raise jinja2.TemplateNotFound(name)
            tree = environment.parse(text, name)
            self._loaded[name] = environment.metered(text, is_included=True)
            self._on_load(tree)
        return self._loaded[name]

    def load_named_in(self, tree: nodes.Template, environment: jinja2.Environment) -> None:
        """Those that are named outright are part of the job, whether or not a row reaches them."""
        statements: Any = tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends))
        needed = {
            getattr(each.template, "value", None) for each in statements if not getattr(each, "ignore_missing", False)
        }
        for name in filter(None, meta.find_referenced_templates(tree)):
            with nullcontext() if name in needed else suppress(jinja2.TemplateNotFound):
                self.load(environment, name)


def assigned_in(tree: nodes.Template) -> set[str]:
    """The names that it sets, which a file that it includes can see."""
    names = {"loop", *(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")}
    names |= {each.name for each in tree.find_all(nodes.Macro)} | {each.target for each in tree.find_all(nodes.Import)}
    imported = (name for each in tree.find_all(nodes.FromImport) for name in each.names)
    return names | {name if isinstance(name, str) else name[-1] for name in imported}
