"""`group`: rows with the same value become one, at the place of the first."""

import pickle
from collections.abc import Iterable, Iterator, Mapping

from bulkgen.errors import RowError
from bulkgen.inputs.batch import MAX_ROW_BYTES
from bulkgen.inputs.cells import printed
from bulkgen.journal.grouping import Grouper
from bulkgen.shapes.expression import Expression
from bulkgen.shapes.unit import Unit
from bulkgen.text import Json


def grouped(units: Iterable[Unit], by: Expression, grouper: Grouper) -> Iterator[Unit]:
    grouper.add(_keyed(unit, by) for unit in units)
    for records in grouper.groups():
        first, size = pickle.loads(record := next(records)), len(record)
        for record in records:
            if (size := size + len(record)) > MAX_ROW_BYTES:
                first.problem = f"its group is above the limit of {MAX_ROW_BYTES >> 20} MB for one row"
                break
            first.members += pickle.loads(record).members
        yield first


def group_value(by: Expression, row: Json) -> str:
    """Raises RowError."""
    value = by.value(row)
    if isinstance(value, list | Mapping):
        raise RowError(f"its group, {by.text}, is a list or an object, and not one value")
    if not (text := printed(value)).strip():
        raise RowError(f"its group, {by.text}, is blank")
    return str(text)


def _keyed(unit: Unit, by: Expression) -> tuple[int, str | None, bytes]:
    """A bad row stands alone, with no id, so that the rest of its group can run."""
    try:
        unit.group = "" if unit.problem else group_value(by, unit.members[0].seen)
    except RowError as error:
        unit.group, unit.problem = "", str(error)
    return unit.number, unit.group or None, pickle.dumps(unit)
