"""After any history of a job with steps, nothing is bought twice and no text outlives the one that it was made from.

Each seed gives one history of changes, reviews, undos, lost journals and kills. An answer repeats its prompt, so it
shows which earlier text it was made from. Set WITHDRAWAL_SEEDS to try more histories.
"""

import os
import random
from contextlib import suppress
from itertools import pairwise
from unittest import mock

import pytest
from provider import MockAnswer

from bulkgen import JobError
from bulkgen.commands.steps.support import joined
from bulkgen.output import writer
from bulkgen.state.output_rows import OutputTracker

SEEDS = range(int(os.environ.get("WITHDRAWAL_SEEDS", "2")))
COMMANDS = 12
STEPS = ("first", "second", "third")
SKUS = "abc"
# A command is killed before it replaces a step's output, just after that, or before it replaces the joined output.
KILL_POINTS = [(writer, "write_parquet"), (OutputTracker, "commit"), (joined, "write_parquet")]


class Killed(BaseException):
    """No command handles this, so it leaves what a kill would."""


class History:
    """A job folder, the random things that happen to it, and what must hold afterwards."""

    def __init__(self, ws, seed):
        self.ws = ws
        self.random = random.Random(seed)
        self.names = dict.fromkeys(SKUS, "fern")
        self.edit_count = 0
        # The answers that must not be bought again, by prompt.
        self.owned = {}
        self.bought_twice = []
        self.withdrawn = set()
        reviews = [self.random.choice(["optional", "optional", "required"]) for _ in STEPS]
        steps = {
            "first": {"prompt": "first {{ sku }} <{{ name }}>", "review": reviews[0]},
            "second": {"prompt": "second {{ sku }}/{{ n }} <{{ first }}>", "each": {"n": [1, 2]}, "review": reviews[1]},
            "third": {"prompt": "third {{ sku }}/{{ n }} <{{ second }}>"},
        }
        ws.job(id="sku", steps=steps, dedupe=self.random.random() < 0.3)
        ws.provider.script = self.reply

    def reply(self, request):
        if request.prompt in self.owned:
            self.bought_twice.append(request.prompt)
        self.owned[request.prompt] = f"{request.prompt} #{request.occurrence}"
        return MockAnswer(self.owned[request.prompt])

    def read_step(self, step):
        name = f"out.{step}.parquet"
        return self.ws.rows(name) if (self.ws.folder / name).exists() else []

    def run(self):
        self.names[self.random.choice(SKUS)] = self.random.choice(["fern", "moss", "rose"])
        skus = [sku for sku in SKUS if sku == "a" or self.random.random() < 0.9]
        self.ws.input([{"sku": sku, "name": self.names[sku]} for sku in skus])
        self.ws.run(step=self.random.choice([None, None, None, "first", "second"]))

    def review(self):
        step = self.random.choice(["first", "first", "second"])
        (self.ws.folder / "sheet.csv").unlink(missing_ok=True)
        self.ws.open_job().review("sheet.csv", step=step, all=True)
        lines = self.ws.table("sheet.csv")
        for line in lines:
            self.edit_count += 1
            choices = [{}, {"decision": "approve"}, {"decision": "approve"}, {"decision": "reject"}]
            line |= self.random.choice([*choices, {"content": f"Edit {self.edit_count}"}])
        rejected = [line for line in lines if line["decision"] == "reject"]
        # A rejection asks for a new answer.
        for line in rejected:
            self.forget_answers(lambda prompt, line=line: prompt.startswith(f"{step} {line['id']} "))
        outdated = {problem.id for problem in self.ws.apply(lines).problems}
        self.withdrawn |= {line["content"] for line in rejected if line["id"] not in outdated}

    def undo(self):
        before = {row["content"] for row in self.read_step("first")}
        is_settled = self.can_export()
        self.ws.undo()
        if is_settled:
            self.withdrawn |= before - {row["content"] for row in self.read_step("first")} - {None}

    def lose_journals(self):
        for step in self.random.sample(STEPS, self.random.randint(1, 3)):
            for path in self.ws.folder.glob(f"out.{step}.parquet.journal*"):
                path.unlink()
            kept = {text for row in self.read_step(step) for text in (row["content"], row.get("draft"))}
            self.forget_answers(
                lambda prompt, step=step, kept=kept: prompt.startswith(step) and self.owned[prompt] not in kept
            )

    def forget_answers(self, matches):
        self.owned = {prompt: text for prompt, text in self.owned.items() if not matches(prompt)}

    def kill(self, command):
        owner, name = self.random.choice(KILL_POINTS)
        calls = iter(range(self.random.randrange(3) if owner is not joined else 0))
        original = getattr(owner, name)

        def call_or_die(*arguments, **options):
            if next(calls, None) is None:
                raise Killed
            return original(*arguments, **options)

        with mock.patch.object(owner, name, call_or_die), suppress(Killed):
            command()

    def take_step(self):
        command = self.random.choice([*[self.run] * 4, *[self.review] * 4, self.undo, self.undo, self.lose_journals])
        # A command may have nothing to work on.
        with suppress(JobError):
            if self.random.random() < 0.25:
                self.kill(command)
            else:
                command()
                if command != self.lose_journals:
                    self.check_texts(self.ws.rows())

    def can_export(self):
        try:
            self.ws.open_job().export("export.parquet")
        except JobError as error:
            assert "withdrawn" in str(error)
            return False
        return True

    def check_texts(self, rows):
        assert not self.bought_twice
        for row in rows:
            assert row["first"] not in self.withdrawn
            for earlier, later in pairwise(STEPS):
                if text := row[later]:
                    # After a kill, a row that has left the input may remain in the later steps.
                    assert row[earlier] or row["sku"] not in {other["sku"] for other in self.read_step(earlier)}
                    assert not any(text == withdrawn or f"<{withdrawn}>" in text for withdrawn in self.withdrawn)
                    assert row["stale"] or row["status"] != "ok" or text.startswith("Edit") or row[earlier] in text


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_bought_twice_or_published_from_a_withdrawn_text(ws, seed):
    history = History(ws, seed)
    history.run()
    for _ in range(COMMANDS):
        history.take_step()
        if history.can_export():
            history.check_texts(ws.rows("export.parquet"))
    ws.run()
    history.check_texts(ws.rows())
    assert ws.run().requests == 0
