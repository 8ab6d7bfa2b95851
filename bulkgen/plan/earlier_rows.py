"""Rebuilds a row of an earlier job's output as versions before 0.3.0 showed it to a template.

A loop over `row` then included the output's private column. Such a prompt was not wrong, so its answer is kept, and
the hash of that answer can be found only by rendering the same text again.
"""

from typing import Any

import msgspec

from bulkgen.io.columns import RowWithState
from bulkgen.output.old_outputs import downgrade_state
from bulkgen.plan.grouping import GroupRows
from bulkgen.records import STATE_COLUMN, Json, RowState, decode_any_row_state
from bulkgen.text import load_json, to_json_text

# The private column was a list, to which format 2 added items. A filled cell has gained items since.
FORMAT_1_STATE_LENGTH = 7
FORMAT_2_STATE_LENGTH = 11
FORMAT_2_CELL_LENGTH = 10
FILLED_INDEX = 9


def list_earlier_rows(row: Json) -> list[Json]:
    """Return the forms that the row may have had. There are none if its private column is not valid."""
    # An output did not keep an id that was not text as `input_id`.
    omissions = ("", "input_id") if "input_id" in row else ("",)
    try:
        rows = [
            _rebuild_row(row, length, omitted, is_filled=is_filled)
            for length, is_filled in (
                (FORMAT_2_STATE_LENGTH, True),
                (FORMAT_2_STATE_LENGTH, False),
                (FORMAT_1_STATE_LENGTH, False),
            )
            for omitted in omissions
        ]
    except (msgspec.DecodeError, ValueError, TypeError, LookupError):
        return []
    return [earlier for index, earlier in enumerate(rows) if earlier not in rows[:index]]


def _rebuild_row(row: Json, length: int, omitted: str, *, is_filled: bool) -> Json:
    earlier = RowWithState(row)
    earlier.pop(omitted, None)
    earlier[STATE_COLUMN] = _shorten_state(_read_old_state(row)[:length], is_filled=is_filled)
    for name, value in row.items():
        if type(value) is GroupRows:
            members = [_rebuild_row(member, length, omitted, is_filled=is_filled) for member in value.rows]
            earlier[name] = GroupRows(members)
    return earlier


def _read_old_state(row: Json) -> list[Any]:
    state = decode_any_row_state(row[STATE_COLUMN])
    encoded = to_json_text(downgrade_state(state, row)) if isinstance(state, RowState) else row[STATE_COLUMN]
    return list(load_json(encoded))


def _shorten_state(state: list[Any], *, is_filled: bool) -> str:
    """Drop the newer items of the lists inside a state. Without `is_filled`, drop what `fill` has recorded too."""
    if len(state) == FORMAT_2_STATE_LENGTH:
        if state[FILLED_INDEX] and is_filled:
            base_id, cells = state[FILLED_INDEX]
            state[FILLED_INDEX] = [base_id, [cell[:FORMAT_2_CELL_LENGTH] for cell in cells]]
        else:
            state[FILLED_INDEX] = None
    return to_json_text(state)
