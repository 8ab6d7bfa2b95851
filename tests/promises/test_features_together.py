"""Random histories with checks, tools, `dedupe`, `where`, previews, the guard, review, undo and pruning, with
ids and without.

Each step is taken twice: as usual, and in a twin folder with every short cut off. The two must agree in all that they
send and publish, and keep the promises.
"""

import dataclasses
import shutil
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from provider import Provider, Refuse, Say, call
from workspace import Workspace

from bulkgen.errors import JobError
from bulkgen.plan.shortcuts import Fingerprint

SKUS = st.sampled_from("abcde")
FAULTS = {"refused": Refuse(400, "refused_by_rule"), "cut": Say("Cut", "length"), "down": Refuse(500)}
NIGHT_FAULTS = st.dictionaries(SKUS, st.sampled_from(list(FAULTS)), max_size=2)
TOOL = """
def stock(sku: str) -> int:
    "How many are left."
    return 3
"""
# What each check turns down. Every answer says which take it is.
CHECKS = [None, "never said", "take 1", "take 2"]
# Tools and checks run on threads, so the order of requests varies.
VARYING = ("latency_ms", "changed_at", "request_id", "completion_id")


@contextmanager
def without_short_cuts():
    with mock.patch.multiple(Fingerprint, has_same_basis=False, has_same_source=False):
        yield


class Folder:
    """One of the twins."""

    def __init__(self, way_of_working):
        self.provider, self.way_of_working = Provider(), way_of_working
        self.ws = Workspace(Path(tempfile.mkdtemp()), self.provider)
        self.provider.script = self.reply
        self.faults, self.nights = {}, 0

    def reply(self, seen):
        if fault := self.faults.get(seen.prompt[0]):
            return FAULTS[fault]
        if "tools" in seen.body and len(seen.messages) == 1:
            return Say(calls=[call("c", "stock", '{"sku": "a"}')])
        return Say(f"{seen.prompt} take {1 + str(seen.messages).count('Again.')} of night {self.nights}")

    def rows(self):
        return self.ws.rows() if (self.ws.folder / "out.parquet").exists() else []

    def observed(self, act):
        """All that a user could see of a step."""
        start, changed_before = len(self.provider.seen), {row["changed_at"] for row in self.rows()}
        with self.way_of_working():
            try:
                result = act(self.ws)
            except JobError as error:
                result = str(error).replace(str(self.ws.folder), "")
        rows = [
            {name: value for name, value in row.items() if name not in VARYING}
            | {"is_news": row["changed_at"] not in {None, *changed_before}}
            for row in self.rows()
        ]
        return result, sorted((seen.messages for seen in self.provider.seen[start:]), key=str), rows


def counts_of(summary):
    return summary.ok, summary.failed, summary.pending, summary.skipped, summary.stale, summary.errors


class Twins(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.quick, self.full = self.folders = Folder(nullcontext), Folder(without_short_cuts)
        self.guard = mock.patch("bulkgen.plan.guard.ALWAYS_ALLOWED", 2)
        self.guard.start()
        self.feed, self.stock = [(sku, 0) for sku in "abcd"], 0
        self.keys, self.banned, self.style = {}, None, 0
        self.ledger_from = 0
        # By id, the editor's text that stands, and the texts that she has rejected or may publish.
        self.edits, self.rejected, self.publishable = {}, set(), set()

    def teardown(self):
        self.guard.stop()
        for folder in self.folders:
            folder.provider.stop()
            shutil.rmtree(folder.ws.folder)

    @initialize(has_ids=st.booleans(), has_tools=st.booleans())
    def choose_the_job(self, has_ids, has_tools):
        self.keys = {"id": "sku" if has_ids else None, "tools": ["tools.py:stock"] if has_tools else None}

    @rule(place=st.integers(0, 5), sku=SKUS, version=st.integers(0, 2))
    def edit_or_add_a_row(self, place, sku, version):
        self.feed[place : place + 1] = [(sku, version)]

    @rule(place=st.integers(0, 4))
    def remove_a_row(self, place):
        if len(self.feed) > 1:
            del self.feed[place % len(self.feed)]

    @rule()
    def move_the_rows_and_the_stock(self):
        self.feed, self.stock = [*self.feed[1:], self.feed[0]], self.stock + 1

    @rule(style=st.integers(0, 1))
    def edit_the_prompt(self, style):
        self.style = style

    @rule(where=st.sampled_from([None, "version != 1", "stock % 2 == 0"]))
    def edit_where(self, where):
        self.keys["where"] = where

    @rule(dedupe=st.booleans())
    def edit_dedupe(self, dedupe):
        self.keys["dedupe"] = dedupe

    @rule(banned=st.sampled_from(CHECKS))
    def edit_the_check(self, banned):
        self.banned = banned

    @rule()
    def lose_the_journal(self):
        if self.quick.rows():
            self.ledger_from = len(self.quick.provider.seen)
            self.edits = {row["id"]: self.edits[row["id"]] for row in self.quick.rows() if row["id"] in self.edits}
            for folder in self.folders:
                folder.ws.lose_journal()

    @rule()
    def prune(self):
        if before := self.quick.rows():
            self.in_both(lambda ws: ws.prune().freed)
            assert self.quick.rows() == before

    @precondition(lambda self: self.keys["id"])
    @rule(review=st.sampled_from([None, "optional", "required"]))
    def edit_review(self, review):
        self.keys["review"] = review

    @precondition(lambda self: self.keys["id"] and self.quick.rows())
    @rule(typed=st.dictionaries(SKUS, st.sampled_from(["approve", "reject", "edit"]), min_size=1))
    def decide(self, typed):
        text = f"hers of night {self.quick.nights}"
        cells = {sku: {"content": f"{sku} {text}"} if word == "edit" else word for sku, word in typed.items()}
        shown = {line["id"]: line["content"] for line in self.quick.ws.review("all.csv", with_decided=True)}
        if not shown:
            return
        problems, sent, rows = self.in_both(lambda ws: ws.decide(**cells).problems)
        assert not sent and not problems
        for sku in typed.keys() & shown.keys():
            self.publishable.add(cells[sku]["content"] if typed[sku] == "edit" else shown[sku])
            if typed[sku] == "edit":
                self.edits[sku] = cells[sku]["content"]
            elif typed[sku] == "reject":
                self.rejected.add(shown[sku])
                self.edits.pop(sku, None)
        self.check_the_decisions(rows)
        again, _, rows_again = self.in_both(lambda ws: dataclasses.astuple(ws.apply())[:5])
        assert not any(again) and rows_again == [row | {"is_news": False} for row in rows], "twice changes nothing"

    @precondition(lambda self: self.quick.rows())
    @rule()
    def undo(self):
        _, sent, rows = self.in_both(lambda ws: ws.undo()[:3])
        assert not sent
        self.check_the_decisions(rows)

    def check_the_decisions(self, rows):
        for row in (row for row in rows if row["error_code"] != "duplicate_id"):
            assert row["content"] == self.edits.get(row["id"], row["content"]), "her text is never lost"
            assert row["content"] not in self.rejected, "a rejected text never returns"
            if "draft" in row:
                assert row["content"] in {None, *self.publishable}, "nothing is published unseen"
            else:
                self.publishable.add(row["content"])

    @rule(faults=NIGHT_FAULTS, count=st.integers(1, 3))
    def preview(self, faults, count):
        before = self.quick.rows()
        self.in_both(lambda ws: [(row.id, row.error) for row in ws.preview(count).rows], faults)
        assert self.quick.rows() == before, "a preview leaves the output alone"

    @rule(faults=NIGHT_FAULTS)
    def retry(self, faults):
        result, _, rows = self.in_both(lambda ws: counts_of(ws.retry()), faults)
        if not isinstance(result, str):
            self.check_the_output(rows)

    @rule(
        faults=NIGHT_FAULTS,
        on_change=st.sampled_from(["stop", "stop", "redo", "keep"]),
        limit=st.sampled_from([None, None, 1]),
    )
    def run(self, faults, on_change, limit):
        def planned(ws):
            plan = ws.plan(on_change=on_change, limit=limit)
            return plan.to_send, plan.guard is not None, plan.new, plan.changed, plan.unchanged, plan.removed

        before = self.quick.rows()
        (to_send, is_guarded, *_), _, _ = self.in_both(planned)
        result, sent, rows = self.in_both(lambda ws: counts_of(ws.run(on_change=on_change, limit=limit)), faults)
        assert isinstance(result, str) == is_guarded, "plan and run agree on the guard"
        if is_guarded:
            assert not sent and self.quick.rows() == before, "a refused run changes nothing"
            return
        assert sum(len(messages) == 1 for messages in sent) <= to_send, "no more rows are sent than were planned"
        assert counts_of(self.quick.ws.status()) == result
        self.check_the_output(rows)
        if not faults and not limit:
            _, sent_again, rows_again = self.in_both(lambda ws: counts_of(ws.run()))
            assert not sent_again, "an answer is paid for once"
            assert rows_again == [row | {"is_news": False} for row in rows]

    def in_both(self, act, faults=None):
        for folder in self.folders:
            folder.faults, folder.nights = faults or {}, folder.nights + 1
            self.write_the_job(folder.ws)
        quick, full = (folder.observed(act) for folder in self.folders)
        assert quick == full, "a short cut gives what the full work does"
        return quick

    def write_the_job(self, ws):
        ws.write("tools.py", TOOL)
        ws.write("rules.py", f"def check(row, answer):\n    return 'Again.' if {self.banned!r} in answer else None\n")
        ws.job(
            [{"sku": sku, "version": version, "stock": self.stock} for sku, version in self.feed],
            prompt=f"{{{{ sku }}}} {{{{ version }}}} {self.style}",
            check="rules.py:check" if self.banned else None,
            limits={"attempts": 1, "concurrency": 1, "repairs": 1, "max_changed": 0},
            **self.keys,
        )

    def check_the_output(self, rows):
        assert [(row["sku"], row["version"]) for row in rows] == self.feed, "one row for each, in order"
        self.check_the_decisions(rows)
        for row in rows:
            if row["content"] and row["status"] != "skipped" and row["error_code"] != "duplicate_id":
                assert row["content"][0] == row["sku"] and (self.banned or "Cut") not in row["content"]
            if row["status"] == "ok" and not row["stale"] and "hers" not in row["content"]:
                assert row["content"].startswith(f"{row['sku']} {row['version']} {self.style} take"), "ok is usable"
        seen = self.quick.provider.seen
        assert [line["request_id"] for line in self.quick.ws.ledger()] == [
            each.request_id for each in seen[self.ledger_from :]
        ], "the books balance"


TestTwins = Twins.TestCase
TestTwins.settings = settings(max_examples=settings().max_examples // 8, stateful_step_count=25)
