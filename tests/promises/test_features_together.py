"""Check that the planning cache never changes what a job sends or writes, whichever features it combines.

Every command runs in two folders: one uses the cache, and the other recomputes every row. Both must send the same
requests and write the same files. Hypothesis generates random histories of edits and commands. The fixed histories at
the end of this file cover sequences that a short random search seldom finds.
"""

import dataclasses
import json
import shutil
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import jinja2
import pytest
from batches import MockBatchProvider
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from judges import give_verdict, is_for_judge, judge_table
from packed import read_items, split_request, with_packs
from provider import MockAnswer, MockError, MockProvider, make_tool_call
from workspace import MODEL, PRICES, Workspace

from bulkgen import JobError
from bulkgen.output.parquet import read_manifest
from bulkgen.plan.fingerprint import Fingerprint

FAILURES = {"refused": MockError(400, "refused_by_rule"), "cut": MockAnswer("Cut", "length"), "down": MockError(500)}
TOOL = """
def stock(sku: str) -> int:
    "Return the number of items in stock."
    return 3
"""
# Tools and checks run on threads, so the order of requests varies. These columns depend on that order or on the time.
VARYING_COLUMNS = ("latency_ms", "changed_at", "request_id", "completion_id")
# These are positions in a batch line, which is a stored format and so does not change.
TOKEN_FIELD = 0
NUMBER_FIELD = 1
SUBMISSION_TIME_FIELD = 7
# This fills the column that the prompt prints, and adds a column for each other language.
FILL = {"body{% if lang != 'fr' %}_{{ lang }}{% endif %}": "<p>{{ content }}</p>"}
FILL_WITHOUT_EACH = {"body": "<p>{{ content }}</p>"}
# These are what the judge's criteria ban. The last one fails the first try of some rows only.
BANNED_TEXTS = ["never said", "try 1", "try", "{{ 'try 1' if version or stock % 2 else 'never said' }}"]
# These are the values of `[escalate]`. The last condition is true of some of the rows that share a request.
ESCALATIONS = [
    None,
    {"model": "Large"},
    {"model": "Larger", "when": "content.startswith(('a', 'c'))"},
    {"model": "Large", "when": "row.version or row.stock % 2 or row.get('lang', '') == 'de'"},
]

SKUS = st.sampled_from("abcde")
INDEXES = st.integers(0, 5)
FAILURES_BY_SKU = st.dictionaries(SKUS, st.sampled_from(list(FAILURES)), max_size=2)
LANGUAGES = st.sampled_from([("fr", "de"), (), ("fr",), ("de", "fr")])
PROTOCOLS = st.sampled_from(["openai", "anthropic"])


@dataclasses.dataclass
class Observation:
    """An observation holds everything that a user could see of one command."""

    result: object
    # These are the messages of each request that was sent live or submitted in a batch.
    sent: list
    rows: list

    @property
    def was_refused(self):
        return isinstance(self.result, str)


class OrderedBatchProvider(MockBatchProvider):
    """This provider returns a batch's results in a fixed order, because lines are submitted again in that order."""

    def _lines(self, results):
        return super()._lines(sorted(results, key=lambda result: result["custom_id"]))


class JobFolder:
    """A job folder is one side of the comparison, and has its own mock provider."""

    def __init__(self, protocol, *, uses_cache):
        self.provider = OrderedBatchProvider(protocol) if protocol else MockProvider()
        self.provider.script = self.reply
        self.ws = Workspace(Path(tempfile.mkdtemp()), self.provider)
        self.journal = self.ws.folder / "out.parquet.journal"
        self.has_batches = bool(protocol)
        self.uses_cache = uses_cache
        self.failures = {}
        self.command_count = 0

    def close(self):
        self.provider.stop()
        shutil.rmtree(self.ws.folder)

    def reply(self, request):
        """Answer with a text that names its prompt, its number of tries and the command that produced it."""
        if failure := self.failures.get(request.prompt[0]):
            return FAILURES[failure]
        if "tools" in request.body and len(request.messages) == 1:
            return MockAnswer(tool_calls=[make_tool_call("c", "stock", '{"sku": "a"}')])
        tries = 1 + str(request.messages).count("Again.")
        return MockAnswer(f"{request.prompt} try {tries} of command {self.command_count}")

    def rows(self):
        return self.ws.rows() if (self.ws.folder / "out.parquet").exists() else []

    def live_requests(self):
        return [request.messages for request in self.provider.requests if request.path != "batch"]

    def batch_requests(self):
        batches = self.provider.batches.values() if self.has_batches else ()
        return [body["messages"] for batch in batches for body in batch.bodies.values()]

    @contextmanager
    def cache_disabled(self):
        """Mark every row as dirty, and make the job and its input look changed.

        The fingerprint alone is not enough, because `apply`, `undo` and `fill` copy clean rows without consulting it.
        """
        if self.journal.exists():
            with closing(sqlite3.connect(self.journal)) as db, db:
                db.execute("UPDATE lines SET settled = ''")
        with mock.patch.multiple(Fingerprint, has_same_job=False, has_same_job_and_input=False):
            yield

    def observe(self, command):
        """Run a command and return its observation. If the command is refused, its result is the error message."""
        live_count = len(self.live_requests())
        batch_count = len(self.batch_requests())
        earlier_times = {None, *(row["changed_at"] for row in self.rows())}
        with nullcontext() if self.uses_cache else self.cache_disabled():
            try:
                result = command(self.ws)
            except JobError as error:
                result = str(error).replace(str(self.ws.folder), "")
        sent = self.live_requests()[live_count:] + self.batch_requests()[batch_count:]
        rows = [
            {name: value for name, value in row.items() if name not in VARYING_COLUMNS}
            | {"has_changed": row["changed_at"] not in earlier_times, "bulkgen_state": comparable_state(row)}
            for row in self.rows()
        ]
        return Observation(result, sorted(sent, key=str), rows)


def comparable_state(row):
    """Decode a row's private column, and blank out the token, the number and the submission time of each batch line."""
    state = json.loads(row["bulkgen_state"])
    for _, line in state.get("batch_lines", ()):
        line[TOKEN_FIELD] = None
        line[NUMBER_FIELD] = None  # Results come in any order, and the next batch follows it.
        line[SUBMISSION_TIME_FIELD] = None
    return state


def get_counts(summary):
    batch_sizes = [batch["requests"] for batch in summary.batches]
    return summary.row_counts | {"errors": summary.errors, "batches": batch_sizes}


def pick(result, *names):
    return [getattr(result, name) for name in names]


def as_unchanged(rows):
    return [row | {"has_changed": False} for row in rows]


def input_row(sku, version=0):
    return {"sku": sku, "version": version, "body": "plain"}


class CacheComparison(RuleBasedStateMachine):
    """This machine has the edits and commands that apply to every job. Its subclasses choose the job."""

    def __init__(self):
        super().__init__()
        self.folders = []
        # The guard normally allows more changed rows than these small inputs have.
        self.guard_patch = mock.patch("bulkgen.plan.guard.ALWAYS_ALLOWED_CHANGES", 2)
        self.guard_patch.start()
        self.feed = [input_row(sku) for sku in "abcd"]
        self.stock = 0
        self.options = {}
        self.limits = {"attempts": 1, "concurrency": 1, "repairs": 1, "max_changed": 0}
        self.languages = ()
        self.style = 0
        self.banned_text = None
        # The ledger has no record of requests that were sent before the journal was lost.
        self.ledger_start = 0
        self.has_lost_journal = False
        # These record the editor's texts by row id, the (id, text) pairs rejected, the texts that an editor has
        # written or decided on, and the texts fit to publish.
        self.edits = {}
        self.rejected = set()
        self.decided = set()
        self.publishable = set()

    def create_folders(self, protocol=None):
        self.cached = JobFolder(protocol, uses_cache=True)
        self.folders = [self.cached, JobFolder(protocol, uses_cache=False)]

    def statuses(self):
        return [row["status"] for row in self.cached.rows()]

    def teardown(self):
        self.guard_patch.stop()
        for folder in self.folders:
            folder.close()

    def has_ids(self):
        return bool(self.options.get("id") or self.options.get("group"))

    @rule(index=INDEXES, sku=SKUS, version=st.integers(0, 2))
    def edit_or_add_row(self, index, sku, version):
        self.feed[index : index + 1] = [input_row(sku, version)]

    @rule(index=INDEXES)
    def remove_row(self, index):
        if len(self.feed) > 1:
            del self.feed[index % len(self.feed)]

    @rule()
    def rotate_rows_and_change_stock(self):
        self.feed.append(self.feed.pop(0))
        self.stock += 1

    @rule(style=st.integers(0, 1))
    def edit_prompt(self, style):
        self.style = style

    @rule(where=st.sampled_from([None, "version != 1", "stock % 2 == 0"]))
    def edit_where(self, where):
        self.options["where"] = where

    @rule(dedupe=st.booleans())
    def edit_dedupe(self, dedupe):
        self.options["dedupe"] = dedupe

    @rule(banned_text=st.sampled_from([None, "never said", "try 1", "try 2"]))
    def edit_check(self, banned_text):
        self.banned_text = banned_text

    @rule(phrase=st.sampled_from([None, "try 1", "try {{ stock % 3 }}"]))
    def edit_checks(self, phrase):
        """No prompt prints the stock, so a change to it reaches a row only through its checks."""
        self.options["checks"] = phrase and {"forbid": [phrase]}

    @precondition(has_ids)
    @rule(review=st.sampled_from([None, "optional", "flagged", "required"]))
    def edit_review(self, review):
        self.options["review"] = review

    @rule()
    def lose_journal(self):
        self.ledger_start = len(self.cached.provider.requests)
        self.has_lost_journal = True
        ids = {row["id"] for row in self.cached.rows()}
        self.edits = {row_id: text for row_id, text in self.edits.items() if row_id in ids}
        for folder in self.folders:
            folder.ws.lose_journal()

    @rule()
    def prune(self):
        before = self.cached.rows()
        self.compare(lambda ws: pick(ws.prune(), "freed_answers", "freed_prompts"))
        assert self.cached.rows() == before, "Pruning must not change the output."

    @precondition(has_ids)
    @rule(decisions=st.dictionaries(INDEXES, st.sampled_from(["approve", "reject", "edit"]), min_size=1, max_size=3))
    def review(self, decisions):
        """Apply an editor's decisions, which are given by line of the review sheet."""

        def read_lines(ws):
            return [(line["id"], line["content"], line.get("problems")) for line in ws.review(with_decided=True)]

        sheet = self.compare(read_lines)
        if sheet.was_refused or not sheet.result:
            return
        chosen = {sheet.result[index % len(sheet.result)]: decision for index, decision in decisions.items()}
        cells = {}
        for (row_id, text, problems), decision in chosen.items():
            cells[row_id] = decision
            # A text that is cut off or fails the check cannot be approved as it is.
            if decision == "edit" or (problems and decision == "approve"):
                self.edits[row_id] = f"{row_id} edited in command {self.cached.command_count}"
                self.publishable.add(self.edits[row_id])
                cells[row_id] = {"content": self.edits[row_id]}
            elif decision == "approve":
                self.publishable.add(text)
            else:
                self.rejected.add((row_id, text))
                self.edits.pop(row_id, None)
        self.decided |= {*self.edits.values(), *(text for _, text, _ in chosen)}
        applied = self.compare(lambda ws: ws.decide(**cells).problems)
        assert not applied.sent and not applied.result
        self.check_decisions(applied.rows)
        again = self.compare(lambda ws: pick(ws.apply(), "approved", "edited", "rejected", "outdated", "invalid"))
        assert not any(again.result), "Applying a sheet twice must record nothing new."
        assert again.rows == as_unchanged(applied.rows)

    @rule()
    def undo(self):
        undone = self.compare(lambda ws: pick(ws.undo(), "run", "withdrawn", "kept"))
        assert not undone.sent
        self.check_decisions(undone.rows)

    @rule(failures=FAILURES_BY_SKU, count=st.integers(1, 3))
    def preview(self, failures, count):
        before = self.cached.rows()
        self.compare(lambda ws: [(row.id, row.error) for row in ws.preview(count).rows], failures)
        assert self.cached.rows() == before, "A preview must not change the output."

    @rule(failures=FAILURES_BY_SKU, index=st.none() | INDEXES)
    def retry(self, failures, index=None):
        """Retry the failed rows, or only the row at `index` of the output."""
        rows = self.cached.rows()
        ids = [] if index is None else [rows[index % len(rows)]["id"]]
        retried = self.compare(lambda ws: get_counts(ws.retry(ids=ids)), failures)
        if not retried.was_refused:
            self.check_output(retried.rows)

    @rule(
        failures=FAILURES_BY_SKU,
        on_change=st.sampled_from(["stop", "redo", "redo", "keep"]),
        limit=st.sampled_from([None, None, 1]),
    )
    def plan_and_run(self, failures=None, on_change="redo", limit=None):
        def plan(ws):
            planned = ws.plan(on_change=on_change, limit=limit)
            names = ("to_send", "new", "changed", "unchanged", "removed", "in_batches")
            return {name: getattr(planned, name) for name in names} | {"is_guarded": planned.guard is not None}

        before = self.cached.rows()
        planned = self.compare(plan).result
        run = self.compare(lambda ws: get_counts(ws.run(on_change=on_change, limit=limit)), failures)
        assert run.was_refused == planned["is_guarded"], "The plan must predict whether the guard refuses the run."
        if run.was_refused:
            assert not run.sent and self.cached.rows() == before, "A refused run must change nothing."
            return
        first_requests = self.count_first_requests(run.sent)
        assert first_requests <= planned["to_send"] + planned["in_batches"], "A run must not exceed its plan."
        assert get_counts(self.cached.ws.status()) == run.result
        self.check_output(run.rows)
        if not failures and not limit and not run.result["pending"] and not planned["in_batches"]:
            again = self.compare(lambda ws: get_counts(ws.run()))
            assert not again.sent, "An answer must be paid for only once."
            assert again.rows == as_unchanged(run.rows)

    def count_first_requests(self, sent):
        return sum(len(messages) == 1 for messages in sent)

    def run(self):
        """Run the job without asking for a plan first, and return the observation."""
        run = self.compare(lambda ws: get_counts(ws.run(on_change="redo")))
        if not run.was_refused:
            self.check_output(run.rows)
        return run

    def run_for_the_first_time(self):
        run = self.run()
        assert run.sent, f"The first run must send requests, but its result was {run.result}."

    def compare(self, command, failures=None):
        """Run a command in both folders, check that they agree, and return the observation."""
        for folder in self.folders:
            folder.failures = failures or {}
            folder.command_count += 1
            self.write_job(folder)
        with_cache, without_cache = (folder.observe(command) for folder in self.folders)
        assert with_cache.result == without_cache.result, "The cache must not change the result of a command."
        assert with_cache.sent == without_cache.sent, "The cache must not change the requests."
        for cached_row, recomputed_row in zip(with_cache.rows, without_cache.rows, strict=True):
            assert cached_row == recomputed_row, "The cache must not change the output."
        return with_cache

    def write_job(self, folder):
        ws = folder.ws
        ws.write("tools.py", TOOL)
        ws.write(
            "rules.py", f"def check(row, answer):\n    return 'Again.' if {self.banned_text!r} in answer else None\n"
        )
        prompt = "{{ sku }} {{ version }} " + str(self.style) + " {{ body }}"
        if self.options.get("group"):
            prompt += "{% if rows|length > 1 %} in {{ rows|length }} variants{% endif %}"
        # In style 0 the languages have equal requests, which `dedupe` can share.
        if self.languages and self.style:
            prompt += " in {{ lang }}"
        write = ws.batch_job if folder.has_batches else ws.job
        write(
            [row | {"stock": self.stock} for row in self.feed],
            prompt=prompt,
            check="rules.py:check" if self.banned_text else None,
            each={"lang": list(self.languages)} if self.languages else None,
            limits=self.limits,
            **self.options,
        )

    def expected_rows(self):
        """Return the SKU, version and language of each row that the output should have, in order."""
        products = self.feed
        if self.options.get("group"):
            first_rows = {}
            for row in self.feed:
                first_rows.setdefault(row["sku"], row)
            products = first_rows.values()
        return [(row["sku"], row["version"], lang) for row in products for lang in self.languages or [None]]

    def check_output(self, rows):
        assert [(row["sku"], row["version"], row.get("lang")) for row in rows] == self.expected_rows()
        self.check_decisions(rows)
        for row in rows:
            content = row["content"]
            if content and row["status"] != "skipped" and row["error_code"] != "duplicate_id":
                assert content[0] == row["sku"] and (self.banned_text or "Cut") not in content
            if row["status"] == "ok" and not row["stale"] and "edited" not in content.split()[1]:
                assert content.startswith(f"{row['sku']} {row['version']} {self.style} "), "The answer is out of date."
        self.check_ledger()

    def check_decisions(self, rows):
        manifest = read_manifest(self.cached.ws.folder / "out.parquet")
        for row in rows:
            if row["error_code"] == "duplicate_id":
                continue
            assert row["content"] == self.edits.get(row["id"], row["content"]), "An editor's text must not be lost."
            assert (row["id"], row["content"]) not in self.rejected, "A rejected text must not return."
            if manifest.last_run.rules.review == "required":
                assert row["content"] in {None, *self.publishable}, "A draft must not be published without approval."
            else:
                self.publishable.add(row["content"])

    def check_ledger(self):
        recorded = [line["request_id"] for line in self.cached.ws.ledger()]
        received = [request.request_id for request in self.cached.provider.requests[self.ledger_start :]]
        assert recorded == received, "The ledger must list every request that the provider received."


class PlainJob(CacheComparison):
    """This job has one output row for each input row, with or without ids and tools."""

    @initialize(has_ids=st.booleans(), has_tools=st.booleans())
    def start(self, has_ids, has_tools=False):
        self.create_folders()
        self.options["id"] = "sku" if has_ids else None
        self.options["tools"] = ["tools.py:stock"] if has_tools else None
        self.run_for_the_first_time()


class ShopJob(CacheComparison):
    """This job uses `group`, `each` and `fill`, and its input is the export of a shop that imports the filled file."""

    def __init__(self):
        super().__init__()
        self.feed = [input_row(sku) for sku in "abac"]

    @initialize(is_grouped=st.booleans(), languages=LANGUAGES, dedupe=st.booleans())
    def start(self, is_grouped, languages, dedupe=False):
        self.create_folders()
        self.configure(is_grouped, languages, dedupe)
        self.run_for_the_first_time()

    def configure(self, is_grouped, languages, dedupe):
        self.edit_group(is_grouped)
        self.edit_each(languages)
        self.edit_dedupe(dedupe)

    @rule(is_grouped=st.booleans())
    def edit_group(self, is_grouped):
        self.options["group"] = "sku" if is_grouped else None
        self.options["id"] = None if is_grouped else "sku"

    @rule(languages=LANGUAGES)
    def edit_each(self, languages):
        self.languages = languages
        self.options["fill"] = FILL if languages else FILL_WITHOUT_EACH

    @rule(only_changed=st.booleans())
    def fill(self, only_changed=False):
        self.write_filled_file(only_changed)

    def write_filled_file(self, only_changed=False):
        """Write the filled file, and return its rows, or None if the command was refused."""

        def fill(ws):
            return [json.loads(line) for line in ws.fill("filled.jsonl", only_changed=only_changed).splitlines()]

        filled = self.compare(fill)
        assert not filled.sent
        self.check_decisions(filled.rows)
        return None if filled.was_refused else filled.result

    @rule()
    def fill_and_import(self):
        """Import the filled file into the shop, so that the next export contains the generated text."""
        if rows := self.write_filled_file():
            assert [row["sku"] for row in rows] == [row["sku"] for row in self.feed]
            self.feed = rows

    @rule()
    def run_import_and_run(self):
        first = self.run()
        if first.was_refused or first.result["pending"] or first.result["failed"]:
            return
        self.fill_and_import()
        second = self.run()
        assert not second.was_refused and not second.sent, "Importing generated text must not cause new requests."

    @rule(index=INDEXES, body=st.sampled_from(["rewritten", "plain"]))
    def edit_body_in_shop(self, index, body):
        self.feed[index % len(self.feed)]["body"] = body
        self.run()


class BatchJob(ShopJob):
    """This is the shop's job with `batch = true`. Its batches stay open across runs until a rule ends them."""

    @initialize(protocol=PROTOCOLS, is_grouped=st.booleans(), languages=LANGUAGES, dedupe=st.booleans())
    def start(self, protocol, is_grouped, languages, dedupe=False):
        self.create_folders(protocol)
        for folder in self.folders:
            folder.provider.keeps_batches_open = True
        self.limits |= {"wait": 0, "batch_rows": 3}
        self.configure(is_grouped, languages, dedupe)
        self.run_for_the_first_time()

    @rule(batch=st.booleans())
    def edit_batch(self, batch):
        self.options["batch"] = batch

    @rule(failures=FAILURES_BY_SKU, ending=st.sampled_from(["completed", "expired", None]))
    def advance_batches(self, failures=None, ending="completed"):
        """Have the provider answer one more line of each open batch, and then end the batch if `ending` is given."""
        for folder in self.folders:
            folder.failures = failures or {}
            folder.command_count += 1
            folder.provider.process_batches(1, ending)

    @rule()
    def complete_batches_and_run(self):
        self.advance_batches()
        self.run()

    @rule()
    def cancel(self):
        cancelled = self.compare(lambda ws: get_counts(ws.cancel()))
        assert not cancelled.sent
        self.check_decisions(cancelled.rows)

    def check_ledger(self):
        """Check the ledger by its length, since it lists a batch's lines only once they are collected."""
        recorded = self.cached.ws.ledger()
        if not self.has_lost_journal and not self.cached.ws.status().batches:
            assert len(recorded) == len(self.cached.live_requests()) + len(self.cached.batch_requests())


class JudgeRules:
    """These add a judge that comes, goes, changes and breaks down to a `CacheComparison`.

    They check that a row is ok only with a verdict that passes its text, and that a verdict is bought once.
    """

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


@pytest.mark.parametrize("machine", [PlainJob, ShopJob, BatchJob])
def test_the_cache_changes_nothing_in_random_histories(machine):
    # Shrinking is off because it takes minutes, and a history is short enough to read as it is.
    options = settings(max_examples=settings().max_examples // 50, stateful_step_count=20, phases=["generate"])
    run_state_machine_as_test(machine, settings=options)


@pytest.mark.parametrize("machine", [JudgedPlainJob, JudgedShopJob, JudgedBatchJob])
def test_a_judge_keeps_its_promises_in_random_histories(machine):
    options = settings(max_examples=settings().max_examples // 75, stateful_step_count=15, phases=["generate"])
    run_state_machine_as_test(machine, settings=options)


class EscalationRules:
    """These add a second model that comes, goes and changes to a `CacheComparison`.

    They check that no row is ok with an answer of the first model that `when` is true of.
    """

    def create_folders(self, protocol=None):
        super().create_folders(protocol)
        self.options["escalate"] = ESCALATIONS[-1]
        self.options["prices"] = dict.fromkeys((MODEL, "Large", "Larger"), PRICES[MODEL])
        for folder in self.folders:
            folder.provider.script = lambda request, folder=folder: self.reply(folder, request)

    def reply(self, folder, request):
        """Fail as the folder says, except that the second model is never cut off. It signs its answers."""
        reply = folder.reply(request)
        if request.body["model"] == MODEL or isinstance(reply, MockError) or reply.tool_calls:
            return reply
        return MockAnswer(f"{request.prompt} signed in command {folder.command_count}")

    @rule(table=st.sampled_from(ESCALATIONS), on_change=st.sampled_from(["redo", "redo", "keep", "stop", None]))
    def edit_escalate(self, table, on_change):
        self.options["escalate"] = table
        if on_change:
            self.plan_and_run({}, on_change)

    def count_first_requests(self, sent):
        """Count a row's first requests to both models as one."""
        counts = Counter(str(messages) for messages in sent if len(messages) == 1)
        return sum((count + 1) // 2 for count in counts.values())

    def check_output(self, rows):
        super().check_output(rows)
        when = jinja2.Environment().compile_expression((self.options["escalate"] or {}).get("when", "false"))
        for row in rows:
            if row["status"] == "ok" and row["content"] not in self.decided:
                assert (row["model"] != MODEL) == ("signed" in row["content"]), "The model must be the writer."
                assert row["model"] != MODEL or not when(content=row["content"], row=row), "The row must escalate."


class EscalatedPlainJob(EscalationRules, PlainJob):
    pass


class EscalatedShopJob(EscalationRules, ShopJob):
    pass


class EscalatedBatchJob(EscalationRules, BatchJob):
    pass


@pytest.mark.parametrize("machine", [EscalatedPlainJob, EscalatedShopJob, EscalatedBatchJob])
def test_escalation_keeps_its_promises_in_random_histories(machine):
    options = settings(max_examples=settings().max_examples // 75, stateful_step_count=15, phases=["generate"])
    run_state_machine_as_test(machine, settings=options)


class PackRules:
    """These add packs of a changing size to a `CacheComparison`, whose checks show an answer on the wrong row."""

    def create_folders(self, protocol=None):
        super().create_folders(protocol)
        self.options["pack"] = 3
        for folder in self.folders:
            folder.provider.script = with_packs(folder.reply)

    @rule(size=st.sampled_from([1, 2, 3, 200]))
    def edit_pack(self, size):
        self.options["pack"] = size

    def count_first_requests(self, sent):
        """Count each prompt once, because a row of a failed pack is sent again."""
        return len({prompt for messages in sent for prompt in list_first_prompts(messages)})

    def check_ledger(self):
        """Check that the ledger has a line for each row of each live request."""
        if not self.cached.has_batches:
            recorded = [line["request_id"] for line in self.cached.ws.ledger()]
            received = self.cached.provider.requests[self.ledger_start :]
            assert recorded == [row.request_id for request in received for row in split_request(request)]


def list_first_prompts(messages):
    """Return the prompts that a request asks for a first answer to."""
    if items := read_items(messages):
        return [item["prompt"] for item in items]
    return [messages[0]["content"]] if len(messages) == 1 else []


class PackedPlainJob(PackRules, PlainJob):
    pass


class PackedShopJob(PackRules, ShopJob):
    pass


class PackedBatchJob(PackRules, BatchJob):
    pass


@pytest.mark.parametrize("machine", [PackedPlainJob, PackedShopJob, PackedBatchJob])
def test_packs_keep_their_promises_in_random_histories(machine):
    options = settings(max_examples=settings().max_examples // 75, stateful_step_count=15, phases=["generate"])
    run_state_machine_as_test(machine, settings=options)


@pytest.fixture
def shop():
    machine = ShopJob()
    yield machine
    machine.teardown()


@pytest.fixture(params=["openai", "anthropic"])
def batch_shop(request):
    """Return a grouped job in two languages, whose first batches are still open."""
    machine = BatchJob()
    try:
        machine.start(request.param, is_grouped=True, languages=("fr", "de"))
        yield machine
    finally:
        machine.teardown()


def test_filled_text_is_recognised_in_the_next_export_even_without_the_journal(shop):
    shop.start(is_grouped=True, languages=("fr", "de"))
    shop.fill_and_import()
    assert all(row["body"].startswith("<p>") for row in shop.feed)
    assert not shop.run().sent
    shop.lose_journal()
    assert not shop.run().sent
    shop.edit_body_in_shop(1, "rewritten")
    shop.run_import_and_run()
    shop.review({0: "reject"})
    shop.fill_and_import()
    assert shop.feed[0]["body"] == "plain"
    shop.plan_and_run()


def test_the_cost_of_a_shared_request_moves_when_the_row_that_paid_leaves(shop):
    shop.start(is_grouped=True, languages=("fr", "de"), dedupe=True)
    shop.edit_each(("de", "fr"))
    shop.run()
    shop.edit_each(("de",))
    assert not shop.run().sent


def test_the_cost_of_a_shared_request_moves_to_a_clean_row_when_the_row_that_paid_is_skipped(shop):
    shop.edit_where("lang == 'de' or stock == 0")
    shop.start(is_grouped=True, languages=("fr", "de"), dedupe=True)
    shop.stock = 1
    assert not shop.run().sent
    assert shop.statuses() == ["skipped", "ok"] * 3


def test_a_row_that_shares_its_request_with_a_clean_row_can_be_retried(shop):
    shop.start(is_grouped=True, languages=("fr", "de"), dedupe=True)
    shop.retry({}, index=0)
    shop.retry({}, index=3)
    assert not shop.run().sent


def test_a_clean_row_can_be_previewed_with_a_check_that_is_then_removed(shop):
    shop.start(is_grouped=True, languages=())
    shop.edit_check("try 1")
    shop.preview({}, count=3)
    shop.edit_check(None)
    assert not shop.run().sent


def test_a_previewed_repair_reaches_the_next_run_even_if_a_sheet_is_applied_first(shop):
    shop.start(is_grouped=True, languages=())
    shop.edit_check("try 1")
    shop.preview({}, count=3)
    shop.edit_check(None)
    shop.review({1: "approve"})
    shop.run()


def test_a_journal_that_is_older_than_the_output_takes_over_the_newer_answers(shop):
    shop.start(is_grouped=True, languages=("fr", "de"))
    backups = {folder.journal: folder.journal.read_bytes() for folder in shop.folders}
    shop.edit_or_add_row(1, "b", version=1)
    shop.remove_row(3)
    shop.run()
    for journal, backup in backups.items():
        journal.write_bytes(backup)
    assert not shop.compare(lambda ws: get_counts(ws.status())).was_refused
    shop.review({0: "approve"})
    shop.fill()
    assert not shop.compare(lambda ws: get_counts(ws.run())).sent


def test_a_variant_and_a_whole_group_can_leave_and_return(shop):
    shop.start(is_grouped=True, languages=("fr", "de"))
    feed = list(shop.feed)
    shop.remove_row(2)
    shop.remove_row(1)
    shop.run()
    shop.feed = feed
    assert not shop.run().sent


def test_a_row_can_be_previewed_with_an_edit_that_is_then_reverted(shop):
    shop.start(is_grouped=True, languages=())
    shop.edit_or_add_row(1, "b", version=1)
    shop.preview({}, count=3)
    shop.fill()
    shop.edit_or_add_row(1, "b", version=0)
    assert not shop.run().sent


def test_rows_can_change_while_their_batch_is_open(batch_shop):
    assert not batch_shop.run().sent
    batch_shop.edit_or_add_row(1, "b", version=1)
    batch_shop.remove_row(3)
    assert len(batch_shop.run().sent) == 2
    batch_shop.complete_batches_and_run()
    assert batch_shop.statuses() == ["ok"] * 4
    batch_shop.run_import_and_run()


def test_a_clean_row_receives_the_answer_of_a_retry_that_stayed_open(batch_shop):
    batch_shop.complete_batches_and_run()
    old_text = batch_shop.cached.rows()[0]["content"]
    batch_shop.retry({}, index=0)
    assert batch_shop.run().result["batches"] == [1]
    batch_shop.complete_batches_and_run()
    assert batch_shop.cached.rows()[0]["content"] != old_text


def test_rows_lose_the_shared_line_of_an_edit_that_was_reverted_while_its_batch_was_open(batch_shop):
    batch_shop.complete_batches_and_run()
    batch_shop.edit_dedupe(True)
    for version in (1, 0):
        batch_shop.edit_or_add_row(1, "b", version)
        batch_shop.run()
    batch_shop.complete_batches_and_run()
