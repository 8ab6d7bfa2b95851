"""Reads the `[checks]` table into a list of checks, and reports its mistakes."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from bulkgen.config.settings import SETTINGS
from bulkgen.config.tables import misplaced_key_error
from bulkgen.errors import JobError, suggest
from bulkgen.io.cells import format_value
from bulkgen.records import Json
from bulkgen.validation.rules import RULES, Rule, SettingKind
from bulkgen.validation.schema import Schema, follow_pointer

# The names that lead from the top of an answer to a field. It is empty for the whole answer.
FieldNames = tuple[str, ...]

EXPECTED_SETTINGS = {
    SettingKind.BOOLEAN: "true or false",
    SettingKind.COUNT: "a whole number, 0 or more",
    SettingKind.TEMPLATE: "a template in quotes",
    SettingKind.LIST: 'a list such as ["a", "b"], or in quotes a template whose lines are the entries',
    SettingKind.SOURCE: "true, false or in quotes a template that gives the source text",
}
# The subschemas under these keywords describe the same value as their parent, or the items of that value.
FIELD_KEYWORDS = ("allOf", "anyOf", "oneOf", "then", "else", "items", "prefixItems")


class SettingTemplate(NamedTuple):
    """One template of a rule's setting."""

    source: str
    # Whether each line of the result is an entry of a list.
    has_lines: bool = False

    def split(self, text: str) -> list[str]:
        """Return the entries in the rendered text, without the blank ones."""
        parts = text.splitlines() if self.has_lines else [text]
        return [entry for part in parts if (entry := part.strip())]


class Check(NamedTuple):
    """One rule, applied to the whole answer or to one field."""

    field: FieldNames
    key: str
    # This is True, a count, or the entries that the templates which have been rendered so far have given.
    setting: bool | int | tuple[str, ...]
    # These have yet to be rendered. Once a job is loaded, only those that use a column are left.
    templates: tuple[SettingTemplate, ...] = ()
    # The fields below `field` whose own tables set this rule to false.
    exempt_fields: tuple[FieldNames, ...] = ()

    @property
    def name(self) -> str:
        """The name under which failures are counted, such as "title.max_length"."""
        return ".".join((*self.field, self.key))

    @property
    def label(self) -> str:
        """What an error message calls the setting."""
        return f"{format_heading(self.field)} {self.key}"

    @property
    def rule_class(self) -> type[Rule]:
        return RULES[self.key]

    @property
    def reads_request(self) -> bool:
        return self.setting is True and self.rule_class.setting_kind is SettingKind.SOURCE


def format_heading(field: FieldNames) -> str:
    return f"[{'.'.join(('checks', *field))}]"


def read_checks(table: Mapping[str, Any]) -> list[Check]:
    """Return the checks that the table turns on. Raise JobError if it has an unknown rule or a wrong setting."""
    settings = list(_list_settings(table, ()))
    checks = []
    for field, key, value in settings:
        if value is not False:
            exempt_fields = tuple(
                other
                for other, other_key, other_value in settings
                if other_key == key and other_value is False and other[: len(field)] == field
            )
            checks.append(_parse_setting(Check(field, key, (), (), exempt_fields), value))
    return checks


def require_fields(table: Mapping[str, Any], schema: Schema | None) -> None:
    """Raise JobError if a table under `[checks]` names a field that the schema does not have."""
    root = schema.document if schema else {}
    pending: list[tuple[FieldNames, Mapping[str, Any], list[Any]]] = [((), table, [root])]
    for parent, entries, schemas in pending:
        fields = find_fields(schemas, root)
        for name, value in entries.items():
            if not isinstance(value, Mapping):
                continue
            field = (*parent, name)
            if name in fields:
                pending.append((field, value, fields[name]))
            elif name in RULES:
                raise _wrong_setting_error(Check(parent, name, ()), value)
            elif schema is None:
                raise JobError(f"{format_heading(field)} names a field of the schema, and the job has no schema.")
            else:
                raise JobError(f'{format_heading(field)}: the schema has no field "{name}". {suggest(name, fields)}')


def _list_settings(table: Mapping[str, Any], field: FieldNames) -> Iterator[tuple[FieldNames, str, Any]]:
    """Yield the field, the key and the value of each rule in a table and in the tables under it."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _list_settings(value, (*field, key))
        elif key in RULES:
            yield field, key, value
        elif key in SETTINGS:
            raise JobError(f'{format_heading(field)} has no rule "{key}". {misplaced_key_error(key)}')
        else:
            raise JobError(f'{format_heading(field)} has no rule "{key}". {suggest(key, RULES)}')


def _parse_setting(check: Check, value: Any) -> Check:
    kind = check.rule_class.setting_kind
    if value is True and kind in (SettingKind.BOOLEAN, SettingKind.SOURCE):
        return check._replace(setting=True)
    if kind is SettingKind.COUNT and type(value) is int and value >= 0:
        return check._replace(setting=value)
    if isinstance(value, str) and kind is SettingKind.LIST:
        return check._replace(templates=(SettingTemplate(value, has_lines=True),))
    if isinstance(value, str) and kind in (SettingKind.TEMPLATE, SettingKind.SOURCE):
        if value.strip().lower() in ("true", "false"):
            raise JobError(f"{check.label} has {value.strip().lower()} in quotes. Write it without them.")
        return check._replace(templates=(SettingTemplate(value),))
    if isinstance(value, list) and kind is SettingKind.LIST and all(type(item) in (str, int, float) for item in value):
        # An include or a loop is meant to give several entries, even where it stands for one item of the list.
        sources = map(format_value, value)
        return check._replace(templates=tuple(SettingTemplate(source, "{%" in source) for source in sources))
    raise _wrong_setting_error(check, value)


def _wrong_setting_error(check: Check, value: Any) -> JobError:
    return JobError(f"{check.label} must be {EXPECTED_SETTINGS[check.rule_class.setting_kind]}, not {value!r:.60}.")


def find_fields(schemas: list[Any], root: Json) -> dict[str, list[Any]]:
    """Return the schemas of each property that a value, or an item of it, can have under these schemas."""
    fields: dict[str, list[Any]] = {}
    seen: set[int] = set()
    pending = list(schemas)
    for schema in pending:
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            for name, subschema in schema.get("properties", {}).items():
                fields.setdefault(name, []).append(subschema)
            pending += [schema[keyword] for keyword in FIELD_KEYWORDS if keyword in schema]
            if "$ref" in schema:
                pending.append(follow_pointer(schema["$ref"], root))
    return fields
