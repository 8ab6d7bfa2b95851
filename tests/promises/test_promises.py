"""Random nights of edits, faults, stops, retries and lost journals, against a simple model of the five promises."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from provider import Bytes, Provider, Refuse, Say, piece, sse
from workspace import PRICES, Workspace

from bulkgen.plan.prepare import Retry
from bulkgen.runtime import Interrupts

SKUS = st.sampled_from("abcde")
FAULTS = {
    "refused": Refuse(400, "refused_by_rule"),
    "truncated": Say("Cut", "length"),
    "down": Refuse(500),
    "broken": Bytes([sse(piece(content="junk"))]),
    "no credit": Refuse(402),
}
STANDING = ("refused", "truncated")
NIGHTS = st.fixed_dictionaries(
    {
        "faults": st.dictionaries(SKUS, st.sampled_from(list(FAULTS)), max_size=2),
        "interrupt_at": st.sampled_from([None, None, 1, 2]),
        "limit": st.sampled_from([None, None, 0, 2]),
        "token_budget": st.sampled_from([None, None, 500]),
    }
)


class Catalogue(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.provider = Provider()
        self.ws = Workspace(Path(tempfile.mkdtemp()), self.provider)
        self.feed, self.style = {}, 0
        # The model: what each prompt was last answered, which prompts' failures stand, and what each row shows.
        self.answers, self.standing, self.shown = {}, set(), {}
        self.kept_styles, self.ledger_from = set(), 0

    def teardown(self):
        self.provider.stop()
        shutil.rmtree(self.ws.folder)

    @initialize()
    def first_feed(self):
        self.feed = dict.fromkeys("abc", 0)

    @rule(sku=SKUS, version=st.integers(0, 2))
    def edit_or_add_a_row(self, sku, version):
        self.feed[sku] = version

    @rule(sku=SKUS)
    def remove_a_row(self, sku):
        if len(self.feed) > 1:
            self.feed.pop(sku, None)

    @rule()
    def reverse_the_rows(self):
        self.feed = dict(reversed(self.feed.items()))

    @rule(style=st.integers(0, 2))
    def edit_the_job(self, style):
        self.style = style

    @rule()
    def lose_the_journal(self):
        if (self.ws.folder / "out.parquet").exists():
            self.ws.lose_journal()
            visible = {prompt for prompt, _ in self.shown.values()}
            self.answers = {prompt: text for prompt, text in self.answers.items() if prompt in visible}
            self.standing &= self.last_failed
            self.ledger_from = len(self.provider.seen)

    @rule(night=NIGHTS, on_change=st.sampled_from(["stop", "stop", "keep", "redo"]))
    def run(self, night, on_change):
        self.night(night, on_change, None)

    @rule(night=NIGHTS, renew=st.booleans())
    def retry(self, night, renew):
        self.night(night, "stop", Retry(ids=frozenset(list(self.feed)[:renew])))

    def prompt(self, sku, style=None):
        return f"{sku} {self.feed[sku]} {self.style if style is None else style}"

    def is_kept(self, sku):
        return sku in self.shown and any(self.shown[sku][0] == self.prompt(sku, style) for style in self.kept_styles)

    def night(self, night, on_change, retry):
        rows = [{"sku": sku, "version": version} for sku, version in self.feed.items()]
        template = f"{{{{ sku }}}} {{{{ version }}}} {self.style}"
        limits = {"attempts": 1, "concurrency": 2}
        self.ws.job(rows, id="sku", prompt=template, prices=PRICES, params={"max_tokens": 20}, limits=limits)
        interrupts, start = Interrupts(), len(self.provider.seen)
        styles_shown = {int(prompt[-1]) for prompt, _ in self.shown.values()}
        self.kept_styles = {"keep": styles_shown, "stop": self.kept_styles, "redo": set()}[on_change] - {self.style}
        good = {sku for sku in self.feed if self.prompt(sku) in self.answers or self.is_kept(sku)}
        owed = {self.prompt(sku) for sku in self.feed.keys() - good}
        allowed = owed | {self.prompt(sku) for sku in retry.ids} if retry else owed - self.standing

        def script(seen):
            if seen.number - start == night["interrupt_at"]:
                interrupts.add()
            return FAULTS.get(night["faults"].get(seen.prompt[0])) or Say(f"{seen.prompt} take {seen.nth}")

        self.provider.script = script
        options = {"on_change": on_change, "limit": night["limit"], "token_budget": night["token_budget"]}
        planned = self.ws.plan(**options)
        summary = self.ws.run(retry=retry, interrupts=interrupts, **options)
        sent = self.provider.seen[start:]

        prompts = [seen.prompt for seen in sent]
        assert len(set(prompts)) == len(prompts) and set(prompts) <= allowed, "an answer is paid for once"
        if not retry and not summary.stopped:
            assert len(sent) == planned.to_send == min(len(allowed), 99 if night["limit"] is None else night["limit"])
        if night["token_budget"]:
            assert summary.prompt_tokens + summary.completion_tokens <= night["token_budget"]
        for seen in sent:
            fault = night["faults"].get(seen.prompt[0])
            if fault is None:
                self.answers[seen.prompt] = f"{seen.prompt} take {seen.nth}"
                self.standing.discard(seen.prompt)
            elif fault in STANDING and seen.prompt[0] not in good:
                self.standing.add(seen.prompt)
            elif fault in ("down", "broken"):
                self.standing.discard(seen.prompt)
        self.check_the_output()
        self.check_the_books()

    def check_the_output(self):
        rows, shown = self.ws.rows(), {}
        assert [row["id"] for row in rows] == list(self.feed), "one output row for each input row, in order"
        for row in rows:
            sku, prompt = row["id"], self.prompt(row["id"])
            assert (row["status"] == "ok") == (prompt in self.answers or self.is_kept(sku)), "ok means usable"
            if prompt in self.answers:
                assert (row["content"], row["stale"]) == (self.answers[prompt], False)
            elif sku in self.shown:
                assert (row["content"], row["stale"]) == (self.shown[sku][1], True), "a bad night blanks nothing"
            if row["content"]:
                shown[sku] = row["content"].split(" take")[0], row["content"]
                assert shown[sku][0] in self.answers and shown[sku][0][0] == sku
        self.shown = shown
        self.last_failed = {self.prompt(row["id"]) for row in rows if row["status"] == "failed"}
        # A transient fault that a stop overtook leaves an earlier standing failure in place.
        codes = ("refused_by_rule", "truncated")
        self.standing |= {self.prompt(row["id"]) for row in rows if row["error_code"] in codes}

    def check_the_books(self):
        ledger, seen = self.ws.ledger(), self.provider.seen[self.ledger_from :]
        billed = {each.request_id: (each.usage or {}).get("total_tokens") for each in seen}
        known = {line["request_id"]: None if line["usage_estimated"] else line["total_tokens"] for line in ledger}
        assert known == billed and len(ledger) == len(seen), "the books balance"
        status = self.ws.status()
        assert status.requests == len(self.provider.seen)
        if not self.ledger_from:
            assert (status.cost_usd or 0) == pytest.approx(sum(line["cost_usd"] or 0 for line in ledger))


TestPromises = Catalogue.TestCase
TestPromises.settings = settings(max_examples=settings().max_examples // 6, stateful_step_count=25)
