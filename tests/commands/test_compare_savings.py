"""`compare` says when a job's own `pack` or `[escalate]` colours a candidate's figures."""

import pytest
from packed import with_packs
from provider import MockAnswer
from workspace import prompt_rows

import bulkgen


def test_a_candidate_says_how_many_of_its_answers_are_the_second_models(ws, provider):
    provider.script = lambda request: MockAnswer("sure" if request.body["model"] == "Large" else "unsure")
    rows = [row | {"known": "sure", "is_hard": number < 2} for number, row in enumerate(prompt_rows(5))]
    ws.job(rows, escalate={"model": "Large", "when": "row.is_hard"})
    assert "2 went to the second model" in ws.cli("compare", "job.toml", "--gold", "known").stdout
    assert "2 to the second model" in (ws.folder / "compare.html").read_text()
    (candidate,) = bulkgen.compare([ws.open_job("job.toml")], 5, gold="known").candidates
    assert (candidate.right, candidate.escalated) == (2, 2)


@pytest.mark.parametrize("has_run", [False, True])
def test_too_few_rows_for_the_jobs_own_pack_get_a_warning_unless_a_run_answered_them(ws, provider, has_run):
    provider.script = with_packs(lambda request: MockAnswer("fern"))
    ws.job([row | {"known": "fern"} for row in prompt_rows(6)], pack=6)
    if has_run:
        ws.run()
    result = ws.cli("compare", "job.toml", "--gold", "known", "-n", 2)
    assert ("A pack of 6 cannot be filled from 2 rows" in result.stderr) is not has_run
