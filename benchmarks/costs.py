"""What one catalogue is billed with each way of saving."""

import json
import subprocess
from pathlib import Path

from measuring import BULKGEN, server

PRODUCTS, SIZES = 500, 4
# By the provider's name for a kind of token, ours and its price in USD a million.
PRICES = {
    "input_tokens": ("input", 3.0),
    "output_tokens": ("output", 15.0),
    "cache_read_input_tokens": ("cached", 0.3),
    "cache_creation_input_tokens": ("cache_write", 3.75),
}
SHARE_PAID = {"live": 1.0, "batch": 0.5}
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
    """The stand-in's bill for one catalogue, beside what bulkgen says that it cost."""
    Path("job.toml").write_text(JOB)
    rows = (f"{n}-{size},Plant {n}\n" for n in range(PRODUCTS) for size in range(SIZES))
    Path("feed.csv").write_text("id,name\n" + "".join(rows))
    savings = ["--dedupe", "--prompt-cache", "--batch"]
    for number, flags in enumerate([[], *([each] for each in savings), savings]):
        with server("anthropic", program="stand_in.py") as (url, billed):
            command = [BULKGEN, "run", "job.toml", "--base-url", f"{url}/v1", "-o", f"{number}.parquet", "--json"]
            said = json.loads(subprocess.run([*command, *flags], capture_output=True, check=True).stdout)["cost_usd"]
        bill = sum(
            SHARE_PAID[way] * tokens * PRICES[kind][1] / 1e6 for way in billed for kind, tokens in billed[way].items()
        )
        print(f"  {' '.join(flags) or 'live'}: billed ${bill:.4f}, reported ${said:.4f}")
