"""Measures what a job costs with each of the options that save money."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from harness import BULKGEN, bulkgen_command, measure, scale_rows, start_server
from tables import Bill, PackBill, Speed, compare_speeds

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


def costs(size: float) -> Iterator[Bill]:
    """Compare a mock provider's bill for one catalogue with the cost that bulkgen reports."""
    Path("job.toml").write_text(JOB)
    products = range(scale_rows(PRODUCTS, size))
    rows = (f"{n}-{variant},Plant {n}\n" for n in products for variant in range(SIZES_PER_PRODUCT))
    Path("feed.csv").write_text("id,name\n" + "".join(rows))
    flag_sets = [[], *([flag] for flag in SAVING_FLAGS), SAVING_FLAGS]
    for number, flags in enumerate(flag_sets):
        with start_server("anthropic", script="batch_server.py") as (url, billed_tokens):
            command = [BULKGEN, "run", "job.toml", "--base-url", f"{url}/v1", "-o", f"{number}.parquet", "--json"]
            result = subprocess.run([*command, *flags], capture_output=True, check=True)
        reported = json.loads(result.stdout)["cost_usd"]
        yield Bill(" ".join(flags) or "None", f"${_compute_bill(billed_tokens):.2f}", f"${reported:.2f}")


def pack(size: float) -> Iterator[PackBill | Speed]:
    """Label short rows at several pack sizes, and then time a packed job under a limit on requests."""
    flags = ["--system", "Say if the review is kind. " * 89, "--prompt", "{{ review }}", "--json"]
    source = _write_reviews(scale_rows(2_000, size))
    for pack_size in ("1", "5", "25", "100"):
        with start_server("--labels") as (url, _):
            command = bulkgen_command(url, source, *flags, "--pack", pack_size, "-o", f"{pack_size}.parquet")
            summary = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        tokens_in = summary["prompt_tokens"]
        tokens_out = summary["completion_tokens"]
        cost = _compute_bill({"live": {"input_tokens": tokens_in, "output_tokens": tokens_out}})
        yield PackBill(pack_size, f"{summary['requests']:,}", f"{tokens_in:,}", f"{tokens_out:,}", f"${cost:.2f}")

    rows = scale_rows(40_000, size)
    rate = 40
    with start_server("--labels", "--rates", rate, "--latency", 0.3) as (url, _):
        result = measure(bulkgen_command(url, _write_reviews(rows), *flags, "--pack", 25))
    yield compare_speeds("pack", "`pack = 25`", rows / result.seconds, "The limit without packing", rate)


def _write_reviews(rows: int) -> Path:
    """Write a CSV file whose rows have about 25 tokens each, and return its path."""
    text = "The plants came on time and were well wrapped. Two have flowered and one has not yet done so."
    path = Path(f"reviews-{rows}.csv")
    path.write_text("id,review\n" + "".join(f"{n},{n}: {text}\n" for n in range(rows)))
    return path


def _compute_bill(billed_tokens: dict[str, dict[str, int]]) -> float:
    """Return the cost in USD of the server's token counts, which it keeps apart for live and batch requests."""
    total = 0.0
    for mode, token_counts in billed_tokens.items():
        for kind, tokens in token_counts.items():
            _, price = PRICES[kind]
            total += PRICE_FACTORS[mode] * tokens * price / 1e6
    return total
