"""Finds the signs that an input is broken, in a plan that may change too few rows for `max_changed` to refuse it.

An export can arrive with an empty column, be cut off, or lose a line of a group. Each looks like an ordinary edit when
its rows are seen alone, so the input is compared with what the last run recorded about it, and so are the tables of
`[data]`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bulkgen.io.arrow import python_values
from bulkgen.io.cells import format_value
from bulkgen.io.chunks import MAX_SHORT_ROWS
from bulkgen.io.columns import normalize_name
from bulkgen.io.formats import DELIMITED, JSONL, detect_format
from bulkgen.output.checksum import is_modified
from bulkgen.output.parquet import read_manifest, read_tables
from bulkgen.plan.grouping import hash_group_key
from bulkgen.plan.planner import Plan
from bulkgen.records import DUPLICATE, INVALID, STATE_COLUMN, InputEnding, Json, RequestTemplate
from bulkgen.state.journal import Journal
from bulkgen.text import format_count, shorten, to_json_text

# Clearing fewer cells of a column than this is an ordinary edit, unless they are most of the rows.
MIN_EMPTIED_CELLS = 3
# The output reserves this name, so it is free to hold ids beside the input's columns.
ROW_ID = STATE_COLUMN
# Databases and spreadsheets write these in place of a value that they lack.
MISSING_VALUES = (
    r"null|none|nil|nan|undefined|\\N|#?n/a|#NAME\?|#(REF|VALUE|DIV/0|NUM)!|\[\]|\{\}|\[object Object\]|-+|\?+"
)
# An editor for HTML leaves its tags in a field that has been cleared.
EMPTY_TEXT = f"(?i)^(\\s|\xa0|&nbsp;|</?(p|br|div|span) ?/?>)*({MISSING_VALUES})?\\s*$"
# A template reads a column without naming it through a variable key, or by going through a whole row.
READS_UNNAMED_COLUMN = re.compile(
    r"[\w)\]]\[\s*[^\W\d]|\.(get|items|values)\(|\|\s*(tojson|items|dictsort)|attribute\s*=\s*\w"
)


def find_damage(plan: Plan, journal: Journal, last_output: Path) -> str | None:
    """Return a sentence that names a broken file whose rows would replace or drop answers, or None if there is none."""
    return _find_replacing_damage(plan, journal, last_output) or _find_dropping_damage(plan, last_output)


def _find_dropping_damage(plan: Plan, last_output: Path) -> str | None:
    """Find an input that stops in the middle of a line, and lacks rows that have answers."""
    notes = plan.read_notes
    if not (plan.counts.dropped and (notes.cut_off_line or notes.final_cells)):
        return None
    manifest = None if is_modified(last_output) else read_manifest(last_output)
    last_row = _read_last_row(last_output) if manifest else {}
    sign = None
    # Some programs end every export with a line that is no row.
    if notes.cut_off_line and last_row.get("error_code") != INVALID:
        sign = f"it ends in the middle of line {notes.cut_off_line}"
    elif manifest:
        # In the row that has always been last, a shorter value is more likely an edit, such as a lower stock level.
        sign = _find_cut_off_cell(plan, last_output, manifest.input_columns, ignored_id=last_row.get("id"))
    dropped = format_count(plan.counts.dropped, "answered row")
    return sign and f"{plan.prepared.config.files.input} looks broken, and this run would drop {dropped}: {sign}."


def _read_last_row(output: Path) -> Json:
    row: Json = {}
    for table in read_tables(output, ["id", "error_code"]):
        if table.num_rows:
            (row,) = table.slice(table.num_rows - 1).to_pylist()
    return row


def _find_replacing_damage(plan: Plan, journal: Journal, last_output: Path) -> str | None:
    summary = plan.input_summary
    counts = plan.counts
    # Without ids, a row whose request has changed counts as dropped.
    changed_count = counts.replaced if summary.has_ids else counts.replaced + min(counts.dropped, counts.to_send)
    if not changed_count:
        return None
    config = plan.prepared.config
    old_template = journal.last_request_template()
    old_tables = old_template.data if old_template else {}
    signs = {
        config.prompts.data[name]: _find_table_damage(old_tables[name].rows, table.rows)
        or _find_lost_table_column(plan, old_tables[name].rows, table.rows)
        for name, table in plan.prepared.request_template.data.items()
        if name in old_tables
    }
    signs[config.files.input] = _find_input_damage(plan, journal, last_output, changed_count)
    for file, sign in signs.items():
        if sign:
            return f"{file} looks broken, and this run would replace good answers: {sign}."
    return None


def _find_table_damage(old_rows: list[Json], new_rows: list[Json]) -> str | None:
    """Find a table of `[data]` that has lost most of its rows from the end."""
    lost_count = len(old_rows) - len(new_rows)
    whole_rows = new_rows[:-1]
    has_lost_most = lost_count >= max(MIN_EMPTIED_CELLS, len(new_rows)) or (old_rows and not new_rows)
    if has_lost_most and whole_rows == old_rows[: len(whole_rows)]:
        return f"it ends after {len(new_rows):,} of the {format_count(len(old_rows), 'row')} that it had"
    return None


def _find_lost_table_column(plan: Plan, old_rows: list[Json], new_rows: list[Json]) -> str | None:
    """Find a column of a table of `[data]` that is missing, or has lost its value in more rows than is allowed."""
    if not new_rows or new_rows == old_rows:
        return None
    new_names = {normalize_name(name): name for name in _list_table_columns(new_rows)}
    min_emptied = min(MIN_EMPTIED_CELLS, len(old_rows) // 2 + 1)
    allowed = plan.prepared.config.reruns.max_changed.resolve(len(old_rows))
    for name in _select_used_columns(plan.prepared.request_template, _list_table_columns(old_rows)):
        old_count = _count_table_values(old_rows, name)
        if old_count < min_emptied:
            continue
        new_name = new_names.get(normalize_name(name))
        if new_name is None:
            return f'its column "{name}" is missing'
        new_count = _count_table_values(new_rows, new_name)
        if not new_count and old_count > min(allowed, len(old_rows) / 2):
            return f'its column "{name}" is blank in every row'
        # A row that has left the table may have taken a value with it.
        emptied_count = old_count - new_count - max(0, len(old_rows) - len(new_rows))
        if emptied_count >= min_emptied and emptied_count > allowed:
            return f'its column "{name}" is blank in {format_count(emptied_count, "row")} that had a value'
    return None


def _list_table_columns(rows: list[Json]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))


def _select_used_columns(template: RequestTemplate, names: list[str]) -> list[str]:
    """Return the columns of a table that the templates name, or all of them if the templates may read any."""
    texts = [template.system, template.prompt, *template.images, *template.files.values()]
    texts += [to_json_text(value) for value in (*template.messages, template.params)]
    source = "\n".join(filter(None, texts))
    normalized_source = normalize_name(source)
    named = [name for name in names if normalize_name(name) in normalized_source]
    return named if named and not READS_UNNAMED_COLUMN.search(source) else names


def _find_input_damage(plan: Plan, journal: Journal, last_output: Path, changed_count: int) -> str | None:
    summary = plan.input_summary
    if sign := _find_cut_off_group(plan, journal.state().last_run.input_ending):
        return sign
    manifest = None if is_modified(last_output) else read_manifest(last_output)
    if manifest is None:
        newly_blank = set(summary.blank_names) - set(journal.state().input_summary.blank_names)
        return f"{min(newly_blank)} is now blank in every row" if newly_blank else None
    # A template finds a column however its heading is spelled, so an export may respell that.
    output_names = {normalize_name(name): output_name for name, output_name in manifest.input_columns.items()}
    old_columns = {
        name: output_name
        for name in plan.input_columns.schema.names
        if name != ROW_ID
        and not plan.is_step_column(name)
        and (output_name := manifest.input_columns.get(name) or output_names.get(normalize_name(name)))
    }
    used_columns = {
        name: output_name
        for name, output_name in old_columns.items()
        if name in summary.columns_used or plan.reads_any_column
    }
    return (
        _find_emptied_column(plan, last_output, used_columns, changed_count)
        or _find_cut_off_cell(plan, last_output, used_columns)
        or _find_short_line(plan, last_output, old_columns)
        or _find_incomplete_group(plan, last_output)
    )


def _read_changed_rows(plan: Plan, last_output: Path, columns: dict[str, str]) -> tuple[Iterator[Any], Iterator[Any]]:
    """Return tables of these columns as they were and as they are, both under the input's names.

    If rows have ids, the tables hold only the rows that would be replaced, and have their ids in `ROW_ID`.
    """
    ids = {position: row_id for row_id, position in plan.table.replaced_ids(plan.counts.replaced).items()}
    has_ids = plan.input_summary.has_ids

    def read_old() -> Iterator[Any]:
        wanted_ids = pa.array(ids.values(), pa.string())
        for table in read_tables(last_output, list({"id", *columns.values()})):
            old = pa.table({ROW_ID: table["id"]} | {name: table[column] for name, column in columns.items()})
            yield old.filter(pc.is_in(table["id"], wanted_ids)) if has_ids else old

    def read_new() -> Iterator[Any]:
        first = 1
        for table in plan.input_columns.tables():
            row_ids = pa.array(map(ids.get, range(first, first + table.num_rows)), pa.string())
            first += table.num_rows
            new = table.select(list(columns)).append_column(ROW_ID, row_ids)
            yield new.filter(row_ids.is_valid()) if has_ids else new

    return read_old(), read_new()


def _find_emptied_column(plan: Plan, last_output: Path, columns: dict[str, str], changed_count: int) -> str | None:
    """Find a column or a nested field that has lost its value in more rows than `max_changed` allows, or in all."""
    answered_count = plan.counts.answered_before
    min_emptied = min(MIN_EMPTIED_CELLS, answered_count // 2 + 1)
    if changed_count < min_emptied or not columns:
        return None
    (old_rows, old_counts), (new_rows, new_counts) = map(_count_values, _read_changed_rows(plan, last_output, columns))
    allowed = plan.prepared.config.reruns.max_changed.resolve(answered_count)
    # These leave out the names that a template expects to be blank at times, such as a sale price inside an `if`.
    blank_names = set(map(normalize_name, plan.input_summary.blank_names))
    new_names = {name for name, count in new_counts.items() if count and name not in old_counts}
    for name, old_count in old_counts.items():
        if any(name.startswith(f"{other}.") or other.startswith(f"{name}.") for other in new_names):
            continue  # The column is stored as text whenever its objects do not fit one type.
        # A row that has left the input may have taken a value with it.
        emptied_count = min(old_count - new_counts[name] - max(0, old_rows - new_rows), changed_count)
        if not new_counts[name]:
            emptied_count = min(old_count, changed_count)
        is_wholly_blank = normalize_name(name) in blank_names and allowed < answered_count
        if emptied_count >= min_emptied and (emptied_count > allowed or is_wholly_blank):
            return f'its column "{name}" is blank in {format_count(emptied_count, "row")} that had a value'
    return None


def _find_short_line(plan: Plan, last_output: Path, columns: dict[str, str]) -> str | None:
    """Find a line of a CSV file that stops before cells in which its row used to have values."""
    short_rows = plan.read_notes.short_rows
    # Some programs leave off the empty cells at the end of every row.
    if not (plan.input_summary.has_ids and 0 < len(short_rows) < min(MAX_SHORT_ROWS, plan.input_summary.rows)):
        return None
    old_tables, new_tables = _read_changed_rows(plan, last_output, columns)
    missing_names = {}
    for row in chain.from_iterable(table.to_pylist() for table in new_tables):
        for cells in short_rows:
            if all(format_value(row[name]) == format_value(cell) for name, cell in cells.items() if name in row):
                missing_names[row[ROW_ID]] = [name for name in columns if name not in cells and not row[name]]
    for row in chain.from_iterable(table.to_pylist() for table in old_tables):
        for name in missing_names.get(row[ROW_ID], ()):
            if format_value(row[name]):
                return f'the line of row {row[ROW_ID]} stops before its "{name}"'
    return None


def _find_cut_off_cell(
    plan: Plan, last_output: Path, columns: dict[str, str], ignored_id: str | None = None
) -> str | None:
    """Find a file that ends partway through the text that the same row had before."""
    for name, text in plan.read_notes.final_cells:
        if name not in columns:
            continue
        new_cells = _iter_texts(plan.input_columns.tables(), name)
        position = max((position for position, cell in enumerate(new_cells, 1) if cell == text), default=0)
        if not position:
            continue
        row_id = plan.staging.row_at(position).scanned.id
        if row_id == ignored_id:
            continue
        for table in read_tables(last_output, ["id", columns[name]]):
            for old_text in _iter_texts([table.filter(pc.equal(table["id"], row_id))], columns[name]):
                if old_text != text and old_text.startswith(text.removeprefix('"')):
                    return f'it ends where the "{name}" of row {row_id} stops short of "{shorten(old_text, 40)}"'
    return None


def _find_cut_off_group(plan: Plan, old: InputEnding | None) -> str | None:
    """Find a file that stops partway through a group, which would then be written again without the rest."""
    new = plan.read_notes.ending
    if not (old and new) or old.last_line == new.last_line:
        return None
    # A cut takes lines from an unbroken series of groups at the end. The file then ends in one of those or the next.
    cut_keys = list(takewhile(lambda key: new.group_sizes.get(key, 0) < old.group_sizes[key], old.group_sizes))
    final_key = next(iter(new.group_sizes), None)
    if final_key not in list(old.group_sizes)[: len(cut_keys) + 1]:
        return None
    shortened_keys = new.group_sizes.keys() & cut_keys
    if final_key and new.lacks_line_break and (cut_keys or not old.lacks_line_break):
        shortened_keys.add(final_key)
    # A file in any other format cannot be read at all once it is cut off.
    if not shortened_keys or detect_format(plan.prepared.input_path) not in (DELIMITED, JSONL):
        return None
    for row_id in plan.table.replaced_ids(plan.counts.replaced):
        group = row_id.rsplit("/", len(plan.input_summary.shape.each))[0]
        key = hash_group_key(group)
        if key in shortened_keys:
            if key not in cut_keys:
                return f"it ends without a line break, in a line of group {group} that has changed"
            return f"it ends after {new.group_sizes[key]} of the {old.group_sizes[key]} lines that group {group} had"
    return None


def _find_incomplete_group(plan: Plan, last_output: Path) -> str | None:
    """Find a line that has become unreadable, and that any of the changed groups may have lost."""
    line_number = plan.read_notes.ungrouped_line
    if line_number is None:
        return None
    tables = read_tables(last_output, ["error_code"])
    old_count = sum(code in (INVALID, DUPLICATE) for code in _iter_texts(tables, "error_code"))
    if plan.counts.kinds["invalid"] <= old_count:
        return None
    return f"its line {line_number} cannot be read or has no group, and may belong to one that has changed"


def _count_values(tables: Iterable[Any]) -> tuple[int, Counter[str]]:
    """Return the number of rows, and the number of values in each column. A nested field is named like `size.cm`."""
    row_count = 0
    counts: Counter[str] = Counter()
    for table in tables:
        row_count += table.num_rows
        flat = table.drop_columns([ROW_ID])
        while any(pa.types.is_struct(field.type) for field in flat.schema):
            flat = flat.flatten()
        counts.update(dict(zip(flat.column_names, map(_count_column_values, flat.columns), strict=True)))
    return row_count, counts


def _count_table_values(rows: list[Json], name: str) -> int:
    return sum(not re.match(EMPTY_TEXT, format_value(row.get(name))) for row in rows)


def _count_column_values(column: Any) -> int:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        has_value = pc.invert(pc.match_substring_regex(column, EMPTY_TEXT))
    elif pa.types.is_floating(column.type):
        has_value = pc.invert(pc.is_nan(column.cast(pa.float64())))
    elif pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        has_value = pc.greater(pc.list_value_length(column), 0)
    else:
        has_value = pc.is_valid(column)
    return int(pc.sum(has_value).as_py() or 0)


def _iter_texts(tables: Iterable[Any], name: str) -> Iterator[str]:
    for table in tables:
        if name in table.column_names:
            yield from map(format_value, python_values(table[name]))
