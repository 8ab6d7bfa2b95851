"""What the output says about a text that answers an earlier request."""

from provider import MockError
from workspace import MODEL, prompt_rows


def test_a_stale_text_has_the_model_that_wrote_it(ws, provider, maybe_lose_journal):
    ws.job(prompt_rows(2))
    ws.run()
    provider.script = lambda request: MockError(400, "odd_row")
    ws.run(model="Amara Quick", limit=1)
    assert ws.column("status") == ["failed", "pending"]
    for _ in range(2):
        assert ws.columns("stale", "model", "model_requested") == [(True, MODEL, MODEL)] * 2
        maybe_lose_journal()
        ws.run(model="Amara Quick")
