"""Adds a judge that comes, goes, changes and breaks down to the random histories of `test_features_together.py`.

Besides the promises that are checked there, a text is published only with a verdict that passes it, and a verdict is
bought once.
"""

import json

import jinja2
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import rule, run_state_machine_as_test
from judges import give_verdict, is_for_judge, judge_table
from provider import MockAnswer, MockError
from test_features_together import BatchJob, PlainJob, ShopJob

from bulkgen.output.parquet import read_manifest

# The last of these fails the first try for some rows only.
BANNED_TEXTS = ["never said", "try 1", "try", "{{ 'try 1' if version or stock % 2 else 'never said' }}"]


class JudgeRules:
    """These rules and checks are added to a `CacheComparison`."""

    is_judge_down = False

    def create_folders(self, protocol=None):
        super().create_folders(protocol)
        self.options["judge"] = judge_table("try 1")
        # These are the requests for the verdicts that the journal has.
        self.bought = []
        for folder in self.folders:
            folder.provider.script = lambda request, folder=folder: self.reply(folder, request)

    def reply(self, folder, request):
        if not is_for_judge(request):
            return folder.reply(request)
        if self.is_judge_down:
            return MockError(400)
        if folder is self.cached and request.path != "batch":
            self.bought.append(json.dumps([request.body.get("system"), request.messages]))
        verdict = json.loads(give_verdict(request).text)
        return MockAnswer(json.dumps(verdict | {"reason": "Fine." if verdict["pass"] else "Again."}))

    @rule(banned=st.sampled_from([None, *BANNED_TEXTS]), on_change=st.sampled_from(["redo", "redo", "keep", None]))
    def edit_judge(self, banned, on_change):
        self.options["judge"] = banned and judge_table(banned)
        if on_change:
            self.plan_and_run({}, on_change)

    @rule()
    def run_while_the_judge_is_down(self):
        self.is_judge_down = True
        self.run()
        self.is_judge_down = False

    def compare(self, command, failures=None):
        if not self.cached.journal.exists():
            self.bought = []  # The output keeps only the verdicts on the requests that still matter.
        observation = super().compare(command, failures)
        assert len(set(self.bought)) == len(self.bought), "A verdict must be bought only once."
        return observation

    def count_first_requests(self, sent):
        return super().count_first_requests([messages for messages in sent if "<answer>" not in str(messages)])

    def check_output(self, rows):
        super().check_output(rows)
        if not self.options["judge"]:
            return
        manifest = read_manifest(self.cached.ws.folder / "out.parquet")
        template = jinja2.Template(self.options["judge"]["criteria"])
        for row in rows:
            text = row["content"]
            if row["status"] == "ok" and text not in self.decided and not manifest.last_run.has_judge_waivers:
                banned = template.render(row).partition("[")[2].removesuffix("].")
                assert banned not in text and row["judge_reason"] == "Fine.", "An ok row must have passed the judge."


class JudgedPlainJob(JudgeRules, PlainJob):
    pass


class JudgedShopJob(JudgeRules, ShopJob):
    pass


class JudgedBatchJob(JudgeRules, BatchJob):
    pass


@pytest.mark.parametrize("machine", [JudgedPlainJob, JudgedShopJob, JudgedBatchJob])
def test_a_judge_keeps_its_promises_in_random_histories(machine):
    options = settings(max_examples=settings().max_examples // 50, stateful_step_count=15, phases=["generate"])
    run_state_machine_as_test(machine, settings=options)
