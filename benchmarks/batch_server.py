"""Runs the tests' mock batch provider as a process: `batch_server.py openai|anthropic`.

It prints its port. When its standard input closes, it prints the tokens that it billed.
"""

import json
import sys
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

from batches import MockBatchProvider
from provider import MockAnswer

ANSWER = "It thrives in sun, and flowers from June. " * 14

if __name__ == "__main__":
    provider = MockBatchProvider(sys.argv[1])
    provider.script = lambda request: MockAnswer(ANSWER)
    print(provider.server_port, flush=True)
    sys.stdin.read()
    billed = {"live": Counter(), "batch": Counter()}
    for request in provider.requests:
        billed["batch" if request.path == "batch" else "live"].update(request.usage)
    print(json.dumps(billed))
