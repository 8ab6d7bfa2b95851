"""Finds the values by which someone may look for one row of a group, such as a variant's SKU or barcode."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from bulkgen.io.cells import format_value
from bulkgen.plan.grouping import InputGroup
from bulkgen.state.journal import Journal
from bulkgen.state.variants import VariantValues, begin_staging_variants, stage_variants

MAX_VALUE_LENGTH = 60
MAX_VALUES = 2500
# A price or a stock level changes every night and names nothing, but a short number may also be a code.
AMOUNT = re.compile(r"-?\d{1,3}|-?\d+[.,]\d{1,2}")
CODE_COLUMN = re.compile(r"sku|code|(?<![a-z])id\b", re.IGNORECASE)


def note_variants(groups: Iterable[InputGroup], journal: Journal) -> Iterator[InputGroup]:
    """Yield the merged groups, and stage the values in which each one's rows differ."""
    begin_staging_variants(journal)
    for group in groups:
        if group.key and len(group.members) > 1 and (values := _find_differing_values(group)):
            stage_variants(journal, group.key, values)
        yield group


def _find_differing_values(group: InputGroup) -> VariantValues:
    cells: dict[str, dict[str | int, None]] = defaultdict(dict)
    for member in group.members[:MAX_VALUES]:
        for name, value in member.prompt_cells.items():
            if isinstance(value, int) or (isinstance(value, str) and 0 < len(value) <= MAX_VALUE_LENGTH):
                cells[name][value] = None
    differing = {name: list(map(format_value, values)) for name, values in cells.items() if len(values) > 1}
    return {
        name: texts
        for name, texts in differing.items()
        if CODE_COLUMN.search(name) or not all(map(AMOUNT.fullmatch, texts))
    }
