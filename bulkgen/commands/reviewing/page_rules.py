"""Describes a job's schema and checks to the review page, so that it can warn of a text that `apply` would refuse.

The page's scripts repeat the common rules. The page names the others, so that an editor knows of them too.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from bulkgen.commands.support.session import Session, load_last_schema
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.cells import convert_cell, convert_value
from bulkgen.output.pages.review_cards import PageRules
from bulkgen.output.parquet import InputColumnsReader
from bulkgen.output.review_sheet import SelectedTexts
from bulkgen.output.schema_columns import find_json_type, list_properties, resolve_subschema
from bulkgen.plan.prepare import load_data_tables, load_job_checks
from bulkgen.records import DataTable, Json
from bulkgen.state.filled import FilledCells
from bulkgen.validation.schema import Schema, iter_subschemas

if TYPE_CHECKING:
    from bulkgen.validation.checks.table import Check
    from bulkgen.validation.checks.templates import LoadedChecks

# review_checks.js repeats these rules.
PAGE_CHECKS = {
    *("min_length", "max_length", "min_words", "max_words"),
    *("forbid", "require", "one_of", "markup", "same_markup"),
}
# These keywords restrict a value, and review_schema.js does not know them.
UNTESTED_KEYWORDS = {
    *("format", "if", "contains", "propertyNames", "patternProperties", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("additionalItems", "$dynamicRef", "$anchor"),
}
# The page tests each field by itself, so it misses these at the top of a schema.
COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "not", "enum", "const"}
SCALAR_KINDS = {"string": "text", "integer": "number", "number": "number", "boolean": "boolean"}
OWN_CHECKS = "the job's own checks"


def load_page_rules(session: Session, config: JobConfig | None, texts: SelectedTexts) -> PageRules:
    """Return the rules for these texts. `config` is None if the command was given only an output."""
    schema = load_last_schema(session.journal)
    fields = _describe_fields(schema)
    untested = list(_list_untested_schema_rules(schema, has_fields=bool(fields[0]["name"]))) if schema else []
    if config.validation.check if config else session.journal.state().last_run.rules.check_digest:
        untested.append(OWN_CHECKS)

    checks: list[Json] = []
    entries_by_row = {}
    if config and config.validation.checks:
        try:
            tables, _ = load_data_tables(config)
            loaded = load_job_checks(config, tables, session.context.interrupts.raise_if_interrupted)
        except JobError as error:
            session.context.observer.warn(f"The page cannot show the limits in [checks]. {error}")
            untested.append(OWN_CHECKS)
        else:
            if loaded:
                checks = _describe_checks(loaded.checks)
                binding = [check for check in loaded.checks if not check.rule_class.editor_may_overrule]
                untested += [OWN_CHECKS for check in binding if check.key not in PAGE_CHECKS]
                if any("entries_index" in check for check in checks):
                    entries_by_row = _render_row_entries(session, config, tables, loaded, texts)
                    if session.journal.state().last_run.shares_requests:
                        untested.append("the rules for other products that have the same text")
    shared = {
        "fields": fields,
        "schema": schema and schema.document,
        "checks": checks,
        "untested": list(dict.fromkeys(untested)),
    }
    return PageRules(shared, entries_by_row)


def _describe_fields(schema: Schema | None) -> list[Json]:
    """Describe each of a card's cells. A cell that holds the whole answer has no name."""
    if schema is None:
        return [{"name": "", "kind": "text"}]
    root = schema.document
    top = resolve_subschema(root, root)
    parts = [top, *(resolve_subschema(part, root) for part in top.get("allOf", ()))]
    required = {name for part in parts for name in part.get("required", ())}
    fields = [
        {"name": name, "kind": _find_kind(subschema, root), "schema": subschema, "is_required": name in required}
        for name, subschema in list_properties(top, root).items()
    ]
    return fields or [{"name": "", "kind": "json", "schema": root}]


def _find_kind(subschema: Any, root: Json) -> str:
    """Return how `AnswerCells` reads a field's cell: as a text, a number, a boolean, a list of texts or JSON."""
    schema = resolve_subschema(subschema, root)
    json_type = find_json_type(schema) or ""
    has_text_items = (
        "prefixItems" not in schema and find_json_type(resolve_subschema(schema.get("items"), root)) == "string"
    )
    return "list" if json_type == "array" and has_text_items else SCALAR_KINDS.get(json_type, "json")


def _list_untested_schema_rules(schema: Schema, *, has_fields: bool) -> Iterator[str]:
    keywords = {keyword for subschema in iter_subschemas(schema.document) for keyword in subschema}
    if keywords & UNTESTED_KEYWORDS or (has_fields and schema.document.keys() & COMBINING_KEYWORDS):
        yield "further rules for the fields, such as the form of a date"
    if schema.may_forbid_extra_properties:  # It is a Pydantic model's, which may have validators.
        yield OWN_CHECKS


def _describe_checks(checks: "tuple[Check, ...]") -> list[Json]:
    row_checks = [check for check in checks if check.templates]
    return [
        {"name": check.name, "key": check.key, "field": check.field, "setting": check.setting}
        | {"exempt": check.exempt_fields}
        | ({"entries_index": row_checks.index(check)} if check.templates else {})
        for check in checks
        if check.key in PAGE_CHECKS
    ]


def _render_row_entries(
    session: Session, config: JobConfig, tables: dict[str, DataTable], loaded: "LoadedChecks", texts: SelectedTexts
) -> dict[str, list[tuple[str, ...] | None]]:
    """Render the checks that use columns for the rows on the page, from the output's copy of those columns."""
    manifest = session.require_output()
    convert = convert_cell if manifest.last_run.has_text_cells else convert_value
    renderer = loaded.create_renderer(config, tables, convert, session.context.interrupts.raise_if_interrupted)
    is_on_page = [check.key in PAGE_CHECKS for check in loaded.checks if check.templates]
    filled = FilledCells(session.journal)
    ids = {item.id for item in texts.list_items()}
    entries_by_row = {}
    for row_id, cells in InputColumnsReader(session.output_path, manifest).rows(manifest.input_columns):
        if row_id in ids and row_id not in entries_by_row:
            rendered = renderer.render_known({"id": row_id} | filled.original_inputs(row_id, cells))
            pairs = zip(rendered, is_on_page, strict=True)
            entries_by_row[row_id] = [entries if is_used else () for entries, is_used in pairs]
    return entries_by_row
