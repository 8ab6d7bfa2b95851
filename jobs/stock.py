"""An example tool. bulkgen describes the function to the model from its signature and its docstring."""

import csv
from functools import cache
from pathlib import Path
from typing import Literal

STOCK_FILE = Path(__file__).parent.parent / "sample_data" / "stock.csv"


@cache
def load_stock() -> dict[str, dict[str, str]]:
    with STOCK_FILE.open(encoding="utf-8", newline="") as file:
        return {row["sku"]: row for row in csv.DictReader(file)}


def check_stock(sku: str, warehouse: Literal["leeds", "bristol"]) -> dict[str, int]:
    """Look up how many units of a product are in a warehouse."""
    if sku not in load_stock():
        raise LookupError(f"No product has the SKU {sku}.")
    return {"units": int(load_stock()[sku][warehouse])}
