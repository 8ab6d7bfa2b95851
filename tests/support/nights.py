"""The nightly runs that the tests of a job's history start from."""

import threading

from provider import MockAnswer
from workspace import PRICES, wait_for


def run_feed(ws, name="plant", rows=2, **options):
    """Write an input whose products have this name, and run the job."""
    ws.job([{"sku": f"P{n}", "name": f"{name} {n}"} for n in range(rows)], id="sku", prompt="{{ name }}", prices=PRICES)
    return ws.run(**options)


def kill_at_prompt(ws, provider, prompt):
    """Run the job one row at a time, and kill it when it sends this prompt."""
    gate = threading.Event()
    script = provider.script
    provider.script = lambda request: MockAnswer(gate=gate) if request.prompt == prompt else script(request)
    process = ws.start("run", "job.toml", "--concurrency", 1)
    wait_for(lambda: provider.requests_by_prompt[prompt])
    process.kill()
    process.wait()
    gate.set()
    provider.script = script
