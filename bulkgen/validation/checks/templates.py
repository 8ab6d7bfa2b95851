"""Renders the templates of `[checks]`: once if they use no column, and otherwise for each row.

The validator receives only the results, so it needs no files or tables, and can run on another machine.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bulkgen.cancellation import CancelCheck
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError, RowError
from bulkgen.io.cells import convert_value
from bulkgen.prompts.files import TemplateFiles, select_named_tables
from bulkgen.prompts.images import ImageLoader
from bulkgen.prompts.render import RenderContext
from bulkgen.records import DataTable, Json, RequestTemplate, digest
from bulkgen.text import fix_surrogates
from bulkgen.validation.checks.table import Check, read_checks
from bulkgen.validation.rules import RULES, InvalidSettingError, Rule, SettingKind

if TYPE_CHECKING:
    from bulkgen.prompts.templates import Template

LIST_FILE_NAME = re.compile(r"[\w ./-]{1,200}\.(txt|csv)")
JINJA_MARKERS = ("{{", "{%", "{#")
# Rows often have the same setting, such as one of a few languages, so this many of their rules are kept.
MAX_CACHED_RULES = 64


class LoadedChecks(NamedTuple):
    """A job's checks, with everything rendered that is the same for all rows."""

    checks: tuple[Check, ...]
    # The text of each file that the templates include, by name.
    files: dict[str, str]
    # A digest of what the job asks for. A failed row is sent again when it changes, so defaults are left out of it.
    fingerprint: str | None

    @property
    def uses_columns(self) -> bool:
        return bool(self.row_check_names)

    @property
    def row_check_names(self) -> set[str]:
        """The names of the checks whose templates use columns."""
        return {check.name for check in self.checks if check.templates}

    def create_renderer(
        self,
        config: JobConfig,
        tables: dict[str, DataTable],
        convert: Callable[[Any], Any],
        check_cancelled: CancelCheck,
    ) -> "CheckRenderer":
        """Compile the templates that use columns. `convert` turns a raw cell into the value that they see."""
        return CheckRenderer(self.checks, _create_context(config, self.files, tables, convert, check_cancelled))

    def describe_for_cache(self) -> list[Any]:
        """Return everything that the results depend on, apart from the rows, the answers and bulkgen itself."""
        libraries = sorted({name for check in self.checks for name in check.rule_class.libraries})
        return [self.fingerprint, [check.name for check in self.checks], list(map(_find_version, libraries))]


def load_checks(config: JobConfig, tables: dict[str, DataTable], check_cancelled: CancelCheck) -> LoadedChecks | None:
    """Return the job's checks, or None if it has none. Raise JobError if one of them is wrong."""
    checks = read_checks(config.checks_with_defaults)
    files: dict[str, str] = {}
    if any(check.templates for check in checks):
        context = _create_context(config, files, tables, convert_value, check_cancelled)
        checks = [
            part for check in checks for part in _render_fixed_templates(check, context, Path(config.files.folder))
        ]
    if not checks:
        return None
    _require_satisfiable_bounds(checks)
    requested = [check for check in checks if check.field or check.key in config.validation.checks]
    return LoadedChecks(tuple(checks), files, _hash_checks(requested, files, tables) if requested else None)


class CheckRenderer:
    """Renders the templates that use columns, for each row."""

    def __init__(self, checks: tuple[Check, ...], context: RenderContext) -> None:
        self._checks = [
            (check, [context.compile(check.label, template.source) for template in check.templates])
            for check in checks
            if check.templates
        ]
        self.templates = [template for _, templates in self._checks for template in templates]

    @property
    def binding_rules_read_any_column(self) -> bool:
        """Whether a check that an editor cannot overrule can read columns that its templates do not name."""
        binding = (templates for check, templates in self._checks if not check.rule_class.editor_may_overrule)
        return any(template.reads_any_column for templates in binding for template in templates)

    def lacks_binding_rule(self, results: Sequence[tuple[str, ...] | None]) -> bool:
        """Return whether `render_known` has left out a check that an editor cannot overrule."""
        pairs = zip(self._checks, results, strict=True)
        return any(entries is None and not check.rule_class.editor_may_overrule for (check, _), entries in pairs)

    def render(self, row: Json, row_name: str) -> list[tuple[str, ...]]:
        """Return the row's entries for each check that has templates.

        Raise RowError if a template fails for the row, and JobError if a rule refuses the result. That
        error calls the row `row_name`.
        """
        return [_render_entries(check, templates, row, row_name) for check, templates in self._checks]

    def render_known(self, row: Json) -> list[tuple[str, ...] | None]:
        """Do the same for a row from an output. A check that needs more than the row holds gets None."""
        results = []
        for check, templates in self._checks:
            entries = None
            with suppress(JobError, RowError):
                entries = _render_entries(check, templates, row, "")
            for template in templates:
                template.finder.resolve(row)
            results.append(None if any(template.finder.missing_names for template in templates) else entries)
        return results


def _render_entries(check: Check, templates: "list[Template]", row: Json, row_name: str) -> tuple[str, ...]:
    entries: tuple[str, ...] = ()
    for setting, template in zip(check.templates, templates, strict=True):
        entries += tuple(setting.split(fix_surrogates(template.render(row))))
    if not check.rule_class.entries_are_independent:  # Such a list accepts any entry.
        try:
            build_row_rule(check.key, check.setting, entries)
        except InvalidSettingError as error:
            raise JobError(f"{row_name}, {check.label}: {error}.") from None
    return entries


def build_rule(key: str, setting: Any) -> Rule:
    """Build a rule from the setting of a check that has no templates left, or raise InvalidSettingError."""
    rule_class = RULES[key]
    if rule_class.setting_kind is SettingKind.TEMPLATE:
        return rule_class("".join(setting))
    return rule_class(list(setting) if isinstance(setting, tuple) else setting)


@lru_cache(MAX_CACHED_RULES)
def build_row_rule(key: str, fixed_entries: Any, row_entries: tuple[str, ...]) -> Rule | None:
    """Build a rule for one row. Return None if the row's setting is blank, and the rule cannot work without one."""
    try:
        return build_rule(key, fixed_entries + row_entries)
    except InvalidSettingError:
        if fixed_entries or row_entries:
            raise
        return None


@cache
def _find_version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:  # The rule reports a missing extra when it is built.
        return None


def _create_context(
    config: JobConfig,
    files: dict[str, str],
    tables: dict[str, DataTable],
    convert: Callable[[Any], Any],
    check_cancelled: CancelCheck,
) -> RenderContext:
    # The included files stay out of the job's request template, because they are in no request.
    template_files = TemplateFiles(RequestTemplate(files=files, data=tables), Path(config.files.folder))
    return RenderContext(convert, ImageLoader(None).message_part, check_cancelled, (), template_files)


def _render_fixed_templates(check: Check, context: RenderContext, folder: Path) -> list[Check]:
    """Render those of a check's templates that use no column, and return the checks that take its place."""
    if not check.templates:
        return [check]
    entries: list[str] = []
    row_templates = []
    for template in check.templates:
        text = template.source
        if check.rule_class.setting_kind is SettingKind.LIST and _is_file_name(text, folder):
            raise JobError(
                f"{check.label} has the name of a file. To read its lines, write '{{% include \"{text}\" %}}'."
            )
        if any(marker in text for marker in JINJA_MARKERS):
            compiled = context.compile(check.label, text)
            if not compiled.is_constant:
                row_templates.append(template)
                continue
            try:
                text = compiled.render({})
            except RowError as error:
                raise JobError(f"{error}.") from None
        entries += template.split(text)

    fixed = check._replace(setting=tuple(entries), templates=())
    if not row_templates:
        return [fixed]
    if entries and check.rule_class.entries_are_independent:
        # A long list is then compiled once, and not again with each row's entries.
        return [fixed, check._replace(templates=tuple(row_templates))]
    return [fixed._replace(templates=tuple(row_templates))]


def _is_file_name(text: str, folder: Path) -> bool:
    return LIST_FILE_NAME.fullmatch(text) is not None and (folder / text).is_file()


def _require_satisfiable_bounds(checks: list[Check]) -> None:
    """Raise JobError if a lower bound is above its upper bound, since every answer would be paid for and fail."""
    bounds = {(check.field, check.key): check.setting for check in checks if type(check.setting) is int}
    for check in checks:
        upper_key = check.key.replace("min_", "max_")
        upper = bounds.get((check.field, upper_key))
        if upper is not None and upper < bounds[check.field, check.key]:
            raise JobError(f"{check.label} is {check.setting}, and {upper_key} is {upper}, so no text can pass.")


def _hash_checks(checks: list[Check], files: dict[str, str], tables: Mapping[str, DataTable]) -> str:
    """Hash the checks in any order. Files and tables count only if a template for each row may read them."""
    sources = [template.source for check in checks for template in check.templates]
    used_files = files if any("{%" in source for source in sources) else {}
    texts = [*sources, *used_files.values()]
    used_tables = select_named_tables(tables, texts)
    return digest((sorted(map(digest, checks)), used_files, used_tables))
