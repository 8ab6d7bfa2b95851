"""Tests for the user's Python check."""

from provider import MockAnswer, MockError
from workspace import prompt_rows

LENGTH_CHECK = "def check(row, answer):\n    return None if len(answer) < row['Stock'] else 'Be shorter.'\n"


def test_a_check_triggers_repairs_and_a_looser_check_accepts_stored_answers_for_free(ws, provider):
    provider.script = lambda request: MockAnswer("x" * (10 - request.occurrence))
    ws.write("rules.py", LENGTH_CHECK)
    ws.job([{"prompt": "a", "stock": 9}, {"prompt": "b", "stock": 1}], check="rules.py:check")
    ws.run()
    assert (ws.column("content"), ws.column("attempts")) == (["x" * 8, None], [2, 3])
    assert (
        ws.column("error_message")[1] == "Be shorter."
        and "Be shorter." in provider.requests[-1].messages[-1]["content"]
    )
    assert ws.run().requests == 0
    ws.write("rules.py", "async def check(row, answer): ...")
    assert (ws.run().requests, ws.column("content")) == (0, ["x" * 8, "x" * 7])


def test_an_answer_that_a_stricter_check_rejects_is_withheld_until_it_is_repaired(ws, provider):
    ws.job([{"prompt": "a", "stock": 5}])
    ws.run()
    provider.script = lambda request: MockError(402)
    ws.write("rules.py", LENGTH_CHECK)
    ws.job(check="rules.py:check")
    assert ws.run().pending == 1 and (ws.column("content"), ws.column("stale")) == ([None], [False])
    provider.script = lambda request: MockAnswer("Ok")
    ws.run()
    assert ws.column("content") == ["Ok"] and provider.requests[-1].messages[1]["content"] == "About a"


def test_a_check_that_raises_stops_the_run_and_keeps_the_answer(ws, provider):
    ws.write("rules.py", "def check(row, answer):\n    return row['colour']\n")
    ws.job(prompt_rows(1), check="rules.py:check")
    stderr = ws.cli("run", "job.toml", code=1).stderr
    assert "rules.py, line 2: KeyError" in stderr and "row['colour']" in stderr
    ws.write("rules.py", "def check(row, answer): ...\n")
    assert ws.run().ok == 1 == len(provider.requests)
