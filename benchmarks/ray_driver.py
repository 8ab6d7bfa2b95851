"""Prints the rows for each second of CPU time with and without Ray, as JSON: `ray_driver.py SIZE`.

It is a separate program because Ray is started only where loopback is the only network.
"""

import json
import sys

from harness import bulkgen_command, measure, scale_rows, start_server, write_prompts

SMALL_ROWS = 2_000
# A job of fewer rows than this would differ too little from the small one to be measured.
MIN_EXTRA_ROWS = 4_000


def measure_speed(url: str, extra_rows: int, *flags: object) -> float:
    """Return the rows for each second of CPU time. Subtracting a small job leaves out the start-up."""
    small, large = (
        measure(bulkgen_command(url, write_prompts(rows), "--concurrency", 1024, *flags))
        for rows in (SMALL_ROWS, SMALL_ROWS + extra_rows)
    )
    return extra_rows / (large.cpu_seconds - small.cpu_seconds)


def main() -> None:
    import ray_sandbox

    extra_rows = max(MIN_EXTRA_ROWS, scale_rows(25_000, float(sys.argv[1])))
    speeds = {}
    with ray_sandbox.start_cluster(nodes=2) as (cluster, _, _), start_server() as (url, _):
        for job, flags in (("Whole replies", []), ("Streamed replies", ["--stream"])):
            speeds[job] = [measure_speed(url, extra_rows, *flags, *ray) for ray in (["--ray", cluster.address], [])]
    print(json.dumps(speeds))


if __name__ == "__main__":
    main()
