"""The benchmarks of the rate limiter, for a job that sets no limits."""

from collections.abc import Iterator
from statistics import fmean, median

from harness import bulkgen_command, measure, start_server, write_prompts
from tables import Pacing

CHART = "pacing.png"
# The server allows each of these numbers of requests a second in turn.
RATES = [100, 40, 160]
SIMULATED_LIMITS = {
    "bucket": "Token bucket",
    "fixed": "Fixed window",
    "sliding": "Sliding window",
    "cap": "Concurrency cap",
    "queue": "Queue",
}


def pacing(size: float) -> Iterator[Pacing]:
    """Run a job against a hidden rate limit that changes, and draw a chart of it."""
    step_s = max(1, round(20 * size))
    limits = [rate for rate in RATES for _ in range(step_s)]
    with start_server("--rates", *RATES, "--step", step_s, "--latency", 0.3) as (url, counts):
        measure(bulkgen_command(url, write_prompts(sum(limits))))
    accepted = [counts["accepted"].get(str(second), 0) for second in range(len(limits))]
    refused = [counts["refused"].get(str(second), 0) for second in range(len(limits))]
    _draw_chart(limits, accepted, refused)
    share_used = sum(accepted) / sum(limits)
    yield Pacing("`pacing`", "Changing rate", f"{share_used:.2f}", "", "", f"{sum(refused) / sum(accepted):.3f}", "")


def simulated(size: float) -> Iterator[Pacing]:
    """Run the rate limiter against simulated providers of each kind."""
    from simulation import random_scenario, simulate

    providers = max(1, round(60 * size))
    for kind, name in SIMULATED_LIMITS.items():
        results = [simulate(random_scenario(kind, seed)) for seed in range(providers)]
        shares = sorted(result.utilization for result in results)
        throttles = [result.throttles_per_row for result in results]
        share_cells = (f"{share:.2f}" for share in (median(shares), shares[providers // 10], shares[0]))
        yield Pacing("`simulated`", name, *share_cells, f"{fmean(throttles):.3f}", f"{max(throttles):.2f}")


def _draw_chart(limits: list[int], accepted: list[int], refused: list[int]) -> None:
    """Draw the requests of each second."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    axes.stairs(limits, baseline=None, color="#555", linestyle="--", label="hidden limit")
    midpoints = [second + 0.5 for second in range(len(limits))]
    axes.plot(midpoints, accepted, color="#2a7d55", linewidth=2, label="accepted")
    axes.bar(midpoints, refused, color="#d9822b", label="refused with 429")
    axes.set(xlabel="seconds", ylabel="requests a second", xlim=(0, len(limits)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper center")
    figure.savefig(CHART, dpi=110)
