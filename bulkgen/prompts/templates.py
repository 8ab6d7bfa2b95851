"""Compiles Jinja templates and expressions, and renders them for a row in a sandbox.

The text in a row is only ever used as a value. It is never compiled as a template.
"""

from collections.abc import Callable, Collection, Iterator, MutableMapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import jinja2
from jinja2 import meta, nodes
from msgspec import Struct

from bulkgen.cancellation import CancelCheck, never_cancelled
from bulkgen.errors import BulkgenError, JobError, RowError
from bulkgen.io.cells import BLANK, format_value
from bulkgen.io.columns import ColumnFinder, RowView
from bulkgen.prompts.field_usage import FieldPath, FieldUsage, PrintedField, find_printed_fields, find_read_fields
from bulkgen.prompts.files import TemplateFiles
from bulkgen.prompts.filters import is_missing
from bulkgen.prompts.html import HtmlSandbox
from bulkgen.prompts.limits import RenderLimiter, check_size
from bulkgen.prompts.sandbox import Sandbox
from bulkgen.records import Json

MAX_VALUES_IN_ERROR = 6
# An expression is compiled as a template that assigns its value to this variable.
RESULT_VARIABLE = "_result"


class _RenderResult(Struct, gc=False):
    text: str
    value: Any


class Template:
    """A compiled template or expression, with the columns that it uses.

    `key` names the setting that it comes from, for error messages. `convert` turns a raw cell into the value that a
    template sees. With `escapes_html`, it escapes the values of its variables. `given_names` are variables that do not
    stand for columns.
    """

    def __init__(
        self,
        key: str,
        source: str,
        convert: Callable[[Any], Any],
        check_cancelled: CancelCheck = never_cancelled,
        template_files: TemplateFiles | None = None,
        *,
        is_expression: bool = False,
        escapes_html: bool = False,
        given_names: Collection[str] = (),
    ) -> None:
        self._given_names = set(given_names)
        self.key = key
        self._convert = convert
        self._tables = template_files.tables if template_files else {}
        self._limiter = RenderLimiter(key, check_cancelled)
        self._includes = IncludeLoader(template_files, on_load=self._analyze)
        self._sandbox = HtmlSandbox(self._limiter, self._tables) if escapes_html else Sandbox(self._limiter)
        self._sandbox.loader = self._includes
        self.json_printer = self._sandbox.json_printer

        self.finder = ColumnFinder(())
        self._variables: list[str] = []
        # One file may set a name that another file uses, so these names do not have to be columns.
        self._assigned_names: set[str] = set()
        self._printed_fields: list[PrintedField] = []
        self._uses_row = False
        # Whether the row decides which file is included.
        self.has_dynamic_includes = False
        # Whether the columns cannot be known in advance, as with a dynamic include or `row | tojson`.
        self.reads_any_column = False
        # If they cannot, these strings of the template may name one, as in `row.get("size", "small")`.
        self.possible_columns: set[str] = set()

        with _translate_compile_errors(key, is_expression):
            if is_expression:
                source = source.strip().removeprefix("{{").removesuffix("}}")
                self._sandbox.compile_expression(source)  # This rejects anything but a single expression.
                source = f"{{% set {RESULT_VARIABLE} = ({source}) %}}"
            self._source = source
            self._template = self._sandbox.compile_template(source)
            tree = self._sandbox.parse(source)
            self._analyze(tree)
        self._read_fields = find_read_fields(tree, [*self._variables, "row"]) if is_expression else []
        # Whether the result is the same for every row.
        self.is_constant = not (self._variables or self._uses_row)
        self.field_usage = FieldUsage(self._printed_fields, self._sandbox, convert)
        self._simple_parts = None if escapes_html else _split_simple_template(tree, self._variables)

    @property
    def variables(self) -> list[str]:
        """The variables that the template uses directly, and not through `row`."""
        return self._variables

    @property
    def uses_row(self) -> bool:
        return self._uses_row

    @property
    def required_variables(self) -> list[str]:
        """The variables that the template uses and does not set itself."""
        return [name for name in self._variables if name not in self._assigned_names]

    @property
    def required_fields(self) -> list[FieldPath]:
        """The fields that a template prints or an expression reads, without allowing for their absence."""
        return [*(field.path for field in self._printed_fields), *self._read_fields]

    @property
    def last_included(self) -> set[str]:
        """The names of the files that the last row included."""
        return self._includes.requested_names

    def render(self, row: Json, row_view: RowView | None = None) -> str:
        """Render the template, or raise RowError. If `row_view` is given, the variable `row` is that instead."""
        if self._simple_parts is not None:
            # This is the fast path for a template that is only text and columns, which does not need Jinja.
            context = self._build_context(row)
            texts = [part if isinstance(part, str) else format_value(context[part.name]) for part in self._simple_parts]
            check_size(sum(map(len, texts)))
            return "".join(texts)
        files_before = self._includes.loaded_count
        try:
            text = self._execute(self._template, row, row_view).text
        except RowError:
            if self._includes.loaded_count == files_before:
                raise
        # A file that was first loaded during this render may use columns that the context lacked, so render again.
        return text if self._includes.loaded_count == files_before else self.render(row, row_view)

    def evaluate(self, row: Json, row_view: RowView | None = None) -> Any:
        """Evaluate an expression for a row, or raise RowError. `row_view` is as for `render`."""
        return self._execute(self._template, row, row_view).value

    def is_true_for(self, row: Json, row_view: RowView | None = None) -> bool:
        """Evaluate an expression for a row as a condition, in which "no" and "0" are false, or raise RowError."""
        return bool(self._execute(self._condition, row, row_view).value)

    def evaluate_or_none(self, row: Json) -> Any:
        """Evaluate an expression for a row, and return None if the result is blank or undefined."""
        result = self.evaluate(row)
        return None if is_missing(result) else result

    @cached_property
    def _condition(self) -> jinja2.Template:
        with _translate_compile_errors(self.key, is_expression=True):
            return self._sandbox.compile_condition(self._source)

    def _analyze(self, tree: nodes.Template) -> None:
        """Record the names that a syntax tree uses. This runs for the template and for each file that it includes."""
        variables = meta.find_undeclared_variables(tree) - self._tables.keys() - self._given_names
        columns_through_row = list(_find_row_lookups(tree))
        self._variables = sorted({*self._variables, *variables} - {"row"})
        columns = [*sorted(variables - {"row"}), *columns_through_row]
        self.finder.add(columns, optional=variables & self._assigned_names)
        self._printed_fields += find_printed_fields(tree, variables - self._assigned_names)
        self._assigned_names |= _find_assigned_names(tree)
        if "row" in variables:
            self._uses_row = True
        if None in meta.find_referenced_templates(tree):
            self.has_dynamic_includes = True
        row_references = sum(map(_is_row_variable, tree.find_all(nodes.Name)))
        if self.has_dynamic_includes or row_references > len(columns_through_row):
            self.reads_any_column = True
        if row_references > len(columns_through_row):
            self.possible_columns.update(filter(None, map(_string_literal, tree.find_all(nodes.Const))))
        self._includes.preload(tree, self._sandbox)

    def _build_context(self, row: Json) -> Json:
        columns = self.finder.resolve(row)
        return {name: self._convert(row[columns[name]]) if name in columns else BLANK for name in self._variables}

    def _execute(self, template: jinja2.Template, row: Json, row_view: RowView | None) -> _RenderResult:
        context = self._build_context(row)
        if self._uses_row:
            context["row"] = RowView(row, self._convert) if row_view is None else row_view
        self._limiter.start_row()
        self._includes.requested_names.clear()
        try:
            # Jinja's `render` would copy the context twice, and would rewrite a traceback that is never shown.
            jinja_context = template.new_context(context | self._tables if self._tables else context, shared=True)
            text = "".join(template.root_render_func(jinja_context))
            value = jinja_context.vars.get(RESULT_VARIABLE)
            return _RenderResult(text, list(value) if isinstance(value, Iterator) else value)
        except (BulkgenError, RowError):
            raise
        except jinja2.TemplateNotFound as error:
            raise RowError(f'{self.key} includes "{error.name}", and the job\'s folder has no such file') from None
        except Exception as error:  # A template can raise whatever its filters and methods raise.
            values = ", ".join(f"{name} = {context[name]!r:.40}" for name in list(context)[:MAX_VALUES_IN_ERROR])
            raise RowError(f"{self.key} cannot be worked out ({error}) with {values or 'this row'}") from error


class IncludeLoader(jinja2.BaseLoader):
    """Loads the files that a template includes or imports, and calls `on_load` once with each file's syntax tree."""

    def __init__(self, files: TemplateFiles | None, on_load: Callable[[nodes.Template], None]) -> None:
        self._files = files
        self._on_load = on_load
        self._loaded: dict[str, jinja2.Template] = {}
        # The names that have been asked for since the caller last cleared this.
        self.requested_names: set[str] = set()

    @property
    def loaded_count(self) -> int:
        return len(self._loaded)

    def load(self, environment: Any, name: str, globals: MutableMapping[str, Any] | None = None) -> jinja2.Template:
        name = str(name)
        if name not in self._loaded:
            source = self._files.read(name) if self._files else None
            if source is None:
                raise jinja2.TemplateNotFound(name)
            tree = environment.parse(source, name)
            self._loaded[name] = environment.compile_template(source, is_included=True)
            self._on_load(tree)
        self.requested_names.add(name)
        return self._loaded[name]

    def preload(self, tree: nodes.Template, environment: jinja2.Environment) -> None:
        """Load the files that a template names with a literal. They are part of the job even if no row reaches them."""
        statements: Any = tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends))
        required = {
            getattr(statement.template, "value", None)
            for statement in statements
            if not getattr(statement, "ignore_missing", False)
        }
        for name in filter(None, meta.find_referenced_templates(tree)):
            try:
                self.load(environment, name)
            except jinja2.TemplateNotFound:
                if name in required:
                    raise


@contextmanager
def _translate_compile_errors(key: str, is_expression: bool) -> Iterator[None]:
    """Turn an error from compiling a template into a JobError that says how to fix it."""
    try:
        yield
    except jinja2.TemplateSyntaxError as error:
        if is_expression:
            hint = "Compare with ==, as in stock == 0"
        else:
            hint = 'Write a column as {{ pot_size }} or {{ row["Pot size"] }}'
        raise JobError(
            f"{error.name or key} is not valid Jinja, at its line {error.lineno} ({error.message}). {hint}."
        ) from None
    except jinja2.TemplateNotFound as error:
        raise JobError(f'{key} includes "{error.name}", and the job\'s folder has no such file.') from None
    except RowError as error:
        raise JobError(f"{key}: {error}.") from None
    except (RecursionError, SyntaxError):  # The code that Jinja generates has reached one of Python's limits.
        raise JobError(f"{key} is nested too deeply. Make it simpler.") from None


def _split_simple_template(tree: nodes.Template, variables: list[str]) -> list[str | nodes.Name] | None:
    """Return the parts of a template that holds only literal text and variables, or None for any other template."""
    parts: list[str | nodes.Name] = []
    for statement in tree.body:
        if not isinstance(statement, nodes.Output):
            return None
        for node in statement.nodes:
            if isinstance(node, nodes.TemplateData):
                parts.append(node.data)
            elif isinstance(node, nodes.Name) and node.name in variables:
                parts.append(node)
            else:
                return None
    return parts


def _find_row_lookups(tree: nodes.Template) -> Iterator[str]:
    """Yield the columns that are named as `row.name`, `row["name"]` or `row.get("name")`.

    A `get` with a default is left out, because its column does not have to exist.
    """
    for node in tree.find_all((nodes.Getitem, nodes.Getattr)):
        if isinstance(node, nodes.Getattr) and _is_row_variable(node.node) and not hasattr(RowView, node.attr):
            yield node.attr
        elif isinstance(node, nodes.Getitem) and _is_row_variable(node.node):
            name = _string_literal(node.arg)
            if name is not None:
                yield name
    for call in tree.find_all(nodes.Call):
        method = call.node
        is_row_get = isinstance(method, nodes.Getattr) and method.attr == "get" and _is_row_variable(method.node)
        if is_row_get and len(call.args) == 1:
            name = _string_literal(call.args[0])
            if name is not None:
                yield name


def _find_assigned_names(tree: nodes.Template) -> set[str]:
    """Return the names that a template sets, which are visible to the files that it includes."""
    names = {"loop"}
    names.update(node.name for node in tree.find_all(nodes.Name) if node.ctx != "load")
    names.update(macro.name for macro in tree.find_all(nodes.Macro))
    names.update(statement.target for statement in tree.find_all(nodes.Import))
    for statement in tree.find_all(nodes.FromImport):
        # An import with `as` is a pair of the name and its alias.
        names.update(name if isinstance(name, str) else name[-1] for name in statement.names)
    return names


def _is_row_variable(node: nodes.Node) -> bool:
    return getattr(node, "name", None) == "row"


def _string_literal(node: nodes.Node) -> str | None:
    value = getattr(node, "value", None)
    return value if isinstance(value, str) else None
