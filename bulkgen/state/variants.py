"""Stores the values that tell a group's rows apart, such as their SKUs. The output has only each column's first."""

import msgspec

from bulkgen.state.journal import Journal
from bulkgen.text import encode_json

# This has the values of each column.
VariantValues = dict[str, list[str]]

_decode_values = msgspec.json.Decoder(VariantValues).decode


def begin_staging_variants(journal: Journal) -> None:
    journal.db.execute("CREATE TEMP TABLE staged_variants (product TEXT PRIMARY KEY, cells TEXT)")


def stage_variants(journal: Journal, base_id: str, values: VariantValues) -> None:
    journal.db.execute("REPLACE INTO staged_variants VALUES (?, ?)", (base_id, encode_json(values).decode()))


def commit_variants(journal: Journal) -> None:
    """Replace the stored values with those that the scan has staged. A scan that grouped nothing leaves none."""
    if not journal.scalar("SELECT 1 FROM temp.sqlite_schema WHERE name = 'staged_variants'"):
        journal.db.execute("DELETE FROM variants WHERE true")
        return
    journal.db.execute("DELETE FROM variants WHERE product NOT IN (SELECT product FROM staged_variants)")
    journal.db.execute("REPLACE INTO variants SELECT * FROM staged_variants EXCEPT SELECT * FROM variants")


def list_variant_columns(journal: Journal) -> set[str]:
    return {name for (name,) in journal.db.execute("SELECT DISTINCT key FROM variants, json_each(cells)")}


def load_variants(journal: Journal, base_id: str) -> VariantValues:
    return _decode_values(journal.scalar("SELECT cells FROM variants WHERE product = ?", base_id) or "{}")
