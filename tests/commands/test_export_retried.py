"""Tests that an exported conversation has the prompt that its answer was bought with."""

import json

import pytest


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("loses_journal", [False, True])
def test_messages_have_the_prompt_of_a_retry(ws, provider, system, loses_journal):
    ws.job([{"id": name, "name": name} for name in ("fern", "moss")], prompt="About {{ name }}", system=system)
    ws.run()
    ws.retry(ids=["fern"], prompt="Again {{ name }}")
    if loses_journal:
        ws.lose_journal()
        ws.run()
    path = ws.open_job().export("rows.jsonl", format="messages")
    prompts = [json.loads(line)["messages"][:-1] for line in path.read_text().splitlines()]
    sent = {request.prompt: request.messages for request in provider.requests}
    assert prompts == [sent["Again fern"], sent["About moss"]]
