"""After any history, losing the journal changes no row's result and buys nothing again.

Each seed gives one history of edits, runs and reviews. After every command, the output is restored into an empty
journal, which must describe the same rows. At intervals the folder is copied without its journal, and the next run must
send the same requests and write the same rows in both. Set LOST_JOURNAL_SEEDS to try more histories.
"""

import os
import random
import shutil
from contextlib import suppress

import pytest
from judges import give_verdict, is_for_judge, judge_table
from msgspec import structs
from packed import with_packs
from provider import MockAnswer, MockError, make_tool_call
from workspace import Workspace

from bulkgen import JobError
from bulkgen.output.parquet import TOKEN_COLUMNS, read_manifest
from bulkgen.output.restore import restore_journal
from bulkgen.output.rows import OutputRowBuilder
from bulkgen.state.database import open_temporary, open_to_read
from bulkgen.state.decide import decide, find_failed_text
from bulkgen.state.queries import load_current_rows

SEEDS = range(int(os.environ.get("LOST_JOURNAL_SEEDS", "4")))
# Every other seed gives a second history, in which `[escalate]` changes too.
CASES = [(seed, False) for seed in SEEDS] + [(seed, True) for seed in SEEDS[1::2]]
STEPS = 12
JOURNAL = "out.parquet.journal"
EARLIER_JOURNAL = "earlier.sqlite"
SKUS = "abcdef"
TOOL = 'def stock(sku: str) -> int:\n    "Count the items in stock."\n    return 37\n'
CHECK = (
    "def check(row, answer):\n    return 'Be calmer.' if {word!r} in answer and row['sku'] != {exempt!r} else None\n"
)
# These are the values that each setting takes in turn.
SETTINGS = {
    "review": [None, "optional", "required", "flagged", "flagged"],
    "dedupe": [False, True],
    "pack": [1, 2, 4],
    "where": [None, None, "version != 1"],
    "allow_truncated": [False, False, True],
    "check": [None, "rules.py:check", "rules.py:check"],
    "checks": [None, {"numbers": True}, {"numbers": True, "forbid": ["loud"]}, {"max_length": 18}],
    "judge": [None, None, judge_table("loud"), judge_table("kk"), judge_table("{{ 'loud' if sku < 'd' else 'p' }}")],
}
ESCALATIONS = [
    None,
    {"model": "Large"},
    {"model": "Larger", "when": "'plain' in content"},
    {"model": "Large", "when": "row.sku < 'd' and 'k' in content"},
]
REPLIES = {
    "plain": 8,
    "loud": 4,
    "37": 2,
    "99": 2,
    "cut off": 1,
    "filtered": 1,
    "refused": 1,
    "down": 1,
    "unauthorised": 1,
}
# These depend on the time or on the order of requests. `shared_with` is lost once its row has a text of its own.
VARYING_COLUMNS = ("latency_ms", "changed_at", "request_id", "completion_id", "bulkgen_state", "shared_with")
USAGE_COLUMNS = (*TOKEN_COLUMNS, "attempts", "cost_usd")
# A journal that keeps its own attempts may report other usage, and these must still agree.
RESULT_NAMES = ("id", "status", "content", "draft", "review", "error_code", "next")


class History:
    """A job folder, and the random things that happen to it."""

    def __init__(self, ws, seed, *, escalates):
        self.ws = ws
        self.choices = SETTINGS | {"escalate": ESCALATIONS} if escalates else SETTINGS
        self.seed = seed
        self.random = random.Random(seed)
        self.step = 0
        self.settings = {name: self.random.choice(values) for name, values in self.choices.items()}
        self.has_tools = self.random.random() < 0.25
        self.rows = {sku: self.make_row(sku) for sku in SKUS}
        self.style = 0
        self.repairs = 1
        self.banned = {"word": "loud", "exempt": ""}
        ws.provider.script = with_packs(self.reply)

    def make_row(self, sku):
        return {"sku": sku, "name": self.random.choice(["fern", "moss", "rose"]), "version": self.random.randrange(2)}

    def reply(self, request):
        """Reply at random, but alike to equal requests in the same step."""
        chance = random.Random(f"{self.seed} {self.step} {request.messages}")
        if request.body["model"].startswith("Large"):
            chance.seed(chance.random())
        if is_for_judge(request):
            return chance.choice([MockError(500), MockAnswer("No verdict."), *[give_verdict(request)] * 10])
        if "tools" in request.body and len(request.messages) == 1:
            return MockAnswer(tool_calls=[make_tool_call("c", "stock", '{"sku": "a"}')])
        (kind,) = chance.choices(list(REPLIES), list(REPLIES.values()))
        text = f"A {kind} {request.prompt[:4]} {''.join(chance.choices('klmnop', k=5))}"
        special = {
            "cut off": MockAnswer(text, "length"),
            "filtered": MockAnswer(text, "content_filter"),
            "refused": MockError(400, "refused_by_rule"),
            "down": MockError(500),
            "unauthorised": MockError(401),
        }
        return special.get(kind, MockAnswer(text))

    def write_job(self):
        self.ws.write("tools.py", TOOL)
        self.ws.write("rules.py", CHECK.format(**self.banned))
        self.ws.job(
            list(self.rows.values()),
            id="sku",
            prompt="{{ name }} {{ version }} " + "!" * self.style,
            tools=["tools.py:stock"] if self.has_tools else None,
            limits={"attempts": 1, "concurrency": 1, "repairs": self.repairs},
            **self.settings,
        )

    def change_job(self):
        change = self.random.choice(["row", "row", "removal", "prompt", "setting", "setting", "check", "repairs"])
        sku = self.random.choice(SKUS)
        if change == "row":
            self.rows[sku] = self.make_row(sku)
        elif change == "removal" and len(self.rows) > 3:
            self.rows.pop(sku, None)
        elif change == "prompt":
            self.style = self.random.randrange(3)
        elif change == "setting":
            name = self.random.choice(list(self.choices))
            if "escalate" in self.choices:
                name = self.random.choice([name, "escalate"])
            self.settings[name] = self.random.choice(self.choices[name])
        elif change == "check":
            self.banned = {"word": self.random.choice(["loud", "plain", "k"]), "exempt": sku}
        elif change == "repairs":
            self.repairs = self.random.randrange(3)

    def run(self):
        self.change_job()
        self.write_job()
        self.ws.run(on_change=self.random.choice(["redo", "redo", "keep"]), limit=self.random.choice([None, None, 2]))

    def retry(self):
        self.ws.retry(ids=self.random.sample(list(self.rows), self.random.randrange(2)))

    def review(self):
        cells = ["approve", "approve", "reject", {"decision": "reject", "note": "Dull."}, {"note": f"Seen {self.step}"}]
        cells += [{"content": f"Edit {self.step}0"}, {"content": f"A loud edit {self.step}"}]
        self.ws.decide(**{sku: self.random.choice(cells) for sku in self.random.sample(SKUS, 3)})

    def take_step(self):
        self.step += 1
        commands = [self.run] * 5 + [self.review] * 3 + [self.retry, self.ws.undo, self.ws.prune, self.lose_journal]
        # A command may have nothing to work on.
        with suppress(JobError):
            self.random.choice(commands)()

    def lose_journal(self):
        self.ws.lose_journal()
        self.ws.run()


def describe_rows(journal, manifest):
    """Return each row as the journal would write it, with what the next run would do for it."""
    builder = OutputRowBuilder(journal, manifest, now=0)
    rows = []
    for history in load_current_rows(journal):
        decision = decide(history, manifest.last_run.rules)
        row = structs.asdict(builder.build(history, decision)) | {"bulkgen_state": None}
        if "shared_with" not in manifest.optional_columns:
            row["shared_with"] = None
        failed = find_failed_text(history, decision)
        resumed = journal.attempt(decision.resume_from) if decision.resume_from and decision.should_send else None
        row["failed_text"] = failed and failed.summary.attempt and journal.attempt(failed.summary.attempt).text
        row["next"] = (decision.should_send, decision.is_undone, bool(decision.unjudged), decision.is_escalated)
        row["resumes"] = resumed and (resumed.text, resumed.conversation, decision.resets_repairs)
        rows.append(row)
    return rows


def describe_restored_rows(output, earlier_journal=None):
    manifest = read_manifest(output)
    with open_temporary(earlier_journal) as journal:
        restore_journal(journal, output, manifest, now=0)
        return describe_rows(journal, manifest)


def check_restored_rows(ws):
    """Restore the output into an empty journal, and into that of a machine which has missed the last command."""
    output = ws.folder / "out.parquet"
    with open_to_read(ws.folder / JOURNAL, print) as journal:
        originals = describe_rows(journal, read_manifest(output))
    for row, original in zip(describe_restored_rows(output), originals, strict=True):
        assert row == original
    with open_to_read(ws.folder / EARLIER_JOURNAL, print) as earlier:
        for row, original in zip(describe_restored_rows(output, earlier), originals, strict=True):
            assert [row[name] for name in RESULT_NAMES] == [original[name] for name in RESULT_NAMES]


def observe_run(ws):
    """Run the job, and return the requests that it sends and the rows that it writes."""
    request_count = len(ws.provider.requests)
    with suppress(JobError):
        ws.run(pack=1)  # Which rows share a pack depends on their order, which a journal's last stop can change.
    sent = sorted(f"{request.body['model']} {request.messages}" for request in ws.provider.requests[request_count:])
    return sent, [row | dict.fromkeys(VARYING_COLUMNS) for row in ws.rows()]


def check_next_run(ws, folder):
    shutil.copytree(ws.folder, folder, ignore=shutil.ignore_patterns("*.journal*"))
    sent, rows = observe_run(Workspace(folder, ws.provider))
    original_sent, original_rows = observe_run(ws)
    assert sent == original_sent
    # Which of the rows that share a request or a verdict reports its cost depends on their order.
    for name in USAGE_COLUMNS:
        total, original_total = (sum(row.pop(name) or 0 for row in table) for table in (rows, original_rows))
        assert total == pytest.approx(original_total), name
    assert rows == original_rows


@pytest.mark.parametrize("seed, escalates", CASES)
def test_losing_the_journal_changes_no_result_and_buys_nothing_again(
    ws, tmp_path_factory, monkeypatch, seed, escalates
):
    history = History(ws, seed, escalates=escalates)
    history.run()
    for step in range(1, STEPS + 1):
        shutil.copy(ws.folder / JOURNAL, ws.folder / EARLIER_JOURNAL)
        history.take_step()
        check_restored_rows(ws)
        if step % 4 == 0:
            # A refused key stops the run, and which rows are sent before that depends on their order.
            with monkeypatch.context() as patch:
                patch.delitem(REPLIES, "unauthorised")
                history.step += 1
                check_next_run(ws, tmp_path_factory.mktemp("copy") / "job")
