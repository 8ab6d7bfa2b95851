"""A tool. The model is told of it from its signature and its docstring."""

import csv
from functools import cache
from pathlib import Path
from typing import Literal

STOCK = Path(__file__).parent.parent / "sample_data" / "stock.csv"


@cache
def levels() -> dict[str, dict[str, str]]:
    with STOCK.open(encoding="utf-8", newline="") as file:
        return {row["sku"]: row for row in csv.DictReader(file)}


def check_stock(sku: str, warehouse: Literal["leeds", "bristol"]) -> dict[str, int]:
    """Look up how many units of a product are in a warehouse."""
    if sku not in levels():
        raise LookupError(f"No product has the SKU {sku}.")
    return {"units": int(levels()[sku][warehouse])}
