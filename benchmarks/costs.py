"""Measures what one catalogue costs with each of the options that save money."""

import json
import subprocess
from pathlib import Path

from harness import BULKGEN, start_server

PRODUCTS = 500
SIZES_PER_PRODUCT = 4
# This maps Anthropic's name for each kind of token to bulkgen's name for it, and its price in USD per million.
PRICES = {
    "input_tokens": ("input", 3.0),
    "output_tokens": ("output", 15.0),
    "cache_read_input_tokens": ("cached", 0.3),
    "cache_creation_input_tokens": ("cache_write", 3.75),
}
PRICE_FACTORS = {"live": 1.0, "batch": 0.5}
SAVING_FLAGS = ["--dedupe", "--prompt-cache", "--batch"]
JOB = f"""
input = "feed.csv"
provider = "anthropic"
api = "messages"
model = "bench"
system = "{"Write plainly, and only from the facts that are given to you. " * 97}"
prompt = "Describe {{{{ name }}}}. It likes sun, flowers in June and needs little water."
[prices.bench]
""" + "".join(f"{name} = {price}\n" for name, price in PRICES.values())


def costs() -> None:
    """Compare a mock provider's bill for one catalogue with the cost that bulkgen reports."""
    Path("job.toml").write_text(JOB)
    rows = (f"{n}-{size},Plant {n}\n" for n in range(PRODUCTS) for size in range(SIZES_PER_PRODUCT))
    Path("feed.csv").write_text("id,name\n" + "".join(rows))
    flag_sets = [[], *([flag] for flag in SAVING_FLAGS), SAVING_FLAGS]
    for number, flags in enumerate(flag_sets):
        with start_server("anthropic", script="batch_server.py") as (url, billed_tokens):
            command = [BULKGEN, "run", "job.toml", "--base-url", f"{url}/v1", "-o", f"{number}.parquet", "--json"]
            result = subprocess.run([*command, *flags], capture_output=True, check=True)
        reported = json.loads(result.stdout)["cost_usd"]
        print(f"  {' '.join(flags) or 'live'}: billed ${_compute_bill(billed_tokens):.4f}, reported ${reported:.4f}")


def _compute_bill(billed_tokens: dict[str, dict[str, int]]) -> float:
    """Return the cost in USD of the server's token counts, which it keeps apart for live and batch requests."""
    total = 0.0
    for mode, token_counts in billed_tokens.items():
        for kind, tokens in token_counts.items():
            _, price = PRICES[kind]
            total += PRICE_FACTORS[mode] * tokens * price / 1e6
    return total
