"""Runs random sequences of edits, failures, stops, retries and lost journals, and compares them with a simple model.

The model checks five promises: an answer is paid for once; the output has one row for each input row, in order; a row
is "ok" only if it has a usable answer; a failure never removes content; and the ledger adds up to the bill.
"""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from provider import MockAnswer, MockError, MockProvider, RawResponse, make_chunk, sse
from workspace import PRICES, Workspace

from bulkgen.plan.prepare import RetrySelection
from bulkgen.runtime import Interrupts

SKUS = st.sampled_from("abcde")
FAILURES = {
    "refused": MockError(400, "refused_by_rule"),
    "truncated": MockAnswer("Cut", "length"),
    "down": MockError(500),
    "broken": RawResponse([sse(make_chunk(content="junk"))]),
    "no credit": MockError(402),
}
# After a permanent failure, only `retry` sends the row again. After a transient one, the next run does.
PERMANENT_FAILURES = ("refused", "truncated")
PERMANENT_ERROR_CODES = ("refused_by_rule", "truncated")
TRANSIENT_FAILURES = ("down", "broken")
RUN_CONDITIONS = st.fixed_dictionaries(
    {
        "failures": st.dictionaries(SKUS, st.sampled_from(list(FAILURES)), max_size=2),
        "interrupt_at": st.sampled_from([None, None, 1, 2]),
        "limit": st.sampled_from([None, None, 0, 2]),
        "token_budget": st.sampled_from([None, None, 500]),
    }
)


class Content(NamedTuple):
    """The text that a row has in the output, and the prompt that it answers."""

    prompt: str
    text: str


class Catalogue(RuleBasedStateMachine):
    """A job over a small product catalogue. A prompt has the form "SKU ROW_VERSION JOB_VERSION"."""

    def __init__(self):
        super().__init__()
        self.provider = MockProvider()
        self.ws = Workspace(Path(tempfile.mkdtemp()), self.provider)
        # The version of each input row, by SKU.
        self.row_versions = {}
        self.job_version = 0

        # The remaining attributes are the model. This one has the latest answer to each prompt.
        self.answers = {}
        self.permanently_failed_prompts = set()
        # The prompts of the rows that have the status "failed" in the output.
        self.failed_prompts_in_output = set()
        self.content_by_sku = {}
        # The earlier versions of the job whose answers `--on-change keep` has kept.
        self.kept_job_versions = set()
        # The number of requests that were sent before the journal was last lost, which the ledger no longer has.
        self.requests_before_ledger = 0

    def teardown(self):
        self.provider.stop()
        shutil.rmtree(self.ws.folder)

    @initialize()
    def create_the_input(self):
        self.row_versions = dict.fromkeys("abc", 0)

    @rule(sku=SKUS, version=st.integers(0, 2))
    def edit_or_add_a_row(self, sku, version):
        self.row_versions[sku] = version

    @rule(sku=SKUS)
    def remove_a_row(self, sku):
        if len(self.row_versions) > 1:
            self.row_versions.pop(sku, None)

    @rule()
    def reverse_the_rows(self):
        self.row_versions = dict(reversed(self.row_versions.items()))

    @rule(version=st.integers(0, 2))
    def edit_the_job(self, version):
        self.job_version = version

    @rule()
    def lose_the_journal(self):
        """Delete the journal, so that only what is in the output can be restored."""
        if (self.ws.folder / "out.parquet").exists():
            self.ws.lose_journal()
            prompts_in_output = {content.prompt for content in self.content_by_sku.values()}
            self.answers = {prompt: text for prompt, text in self.answers.items() if prompt in prompts_in_output}
            self.permanently_failed_prompts &= self.failed_prompts_in_output
            self.requests_before_ledger = len(self.provider.requests)

    @rule(conditions=RUN_CONDITIONS, on_change=st.sampled_from(["stop", "stop", "keep", "redo"]))
    def run(self, conditions, on_change):
        self.run_and_check(conditions, on_change, None)

    @precondition(lambda self: (self.ws.folder / "out.parquet").exists())
    @rule(conditions=RUN_CONDITIONS, names_first_row=st.booleans())
    def retry(self, conditions, names_first_row):
        ids = list(self.row_versions)[:1] if names_first_row else []
        self.run_and_check(conditions, "stop", RetrySelection(ids=frozenset(ids)))

    def prompt(self, sku, job_version=None):
        if job_version is None:
            job_version = self.job_version
        return f"{sku} {self.row_versions[sku]} {job_version}"

    def is_answered(self, sku):
        """Return whether the row has an answer to its current prompt, or to that of a kept version of the job."""
        if self.prompt(sku) in self.answers:
            return True
        content = self.content_by_sku.get(sku)
        kept_prompts = {self.prompt(sku, version) for version in self.kept_job_versions}
        return content is not None and content.prompt in kept_prompts

    def run_and_check(self, conditions, on_change, retry):
        """Run the job once, update the model from the requests that it sent, and check every promise."""
        self.write_job()
        self.update_kept_versions(on_change)
        answered_skus = {sku for sku in self.row_versions if self.is_answered(sku)}
        unanswered_prompts = {self.prompt(sku) for sku in self.row_versions.keys() - answered_skus}
        if retry:
            allowed_prompts = unanswered_prompts | {self.prompt(sku) for sku in retry.ids}
        else:
            allowed_prompts = unanswered_prompts - self.permanently_failed_prompts
        interrupts = Interrupts()
        earlier_requests = len(self.provider.requests)

        def reply_to(request):
            if request.number - earlier_requests == conditions["interrupt_at"]:
                interrupts.add()
            failure = conditions["failures"].get(request.prompt[0])
            return FAILURES[failure] if failure else MockAnswer(f"{request.prompt} take {request.occurrence}")

        self.provider.script = reply_to
        limit = conditions["limit"]
        token_budget = conditions["token_budget"]
        options = {"on_change": on_change, "limit": limit, "token_budget": token_budget}
        plan = self.ws.plan(**options)
        summary = self.ws.run(retry=retry, interrupts=interrupts, **options)
        requests = self.provider.requests[earlier_requests:]

        prompts = [request.prompt for request in requests]
        assert len(set(prompts)) == len(prompts), "an answer is paid for once"
        assert set(prompts) <= allowed_prompts, "an answer is paid for once"
        if not retry and not summary.stopped:
            expected = len(allowed_prompts) if limit is None else min(len(allowed_prompts), limit)
            assert len(requests) == plan.to_send == expected
        if token_budget:
            assert summary.prompt_tokens + summary.completion_tokens <= token_budget
        self.record_replies(requests, conditions["failures"], answered_skus)
        self.check_the_output()
        self.check_the_ledger()

    def write_job(self):
        rows = [{"sku": sku, "version": version} for sku, version in self.row_versions.items()]
        template = f"{{{{ sku }}}} {{{{ version }}}} {self.job_version}"
        limits = {"attempts": 1, "concurrency": 2}
        self.ws.job(rows, id="sku", prompt=template, prices=PRICES, params={"max_tokens": 20}, limits=limits)

    def update_kept_versions(self, on_change):
        if on_change == "keep":
            self.kept_job_versions = {int(content.prompt[-1]) for content in self.content_by_sku.values()}
        elif on_change == "redo":
            self.kept_job_versions = set()
        self.kept_job_versions.discard(self.job_version)

    def record_replies(self, requests, failures, answered_skus):
        """Update the model with the reply that the provider gave to each request."""
        for request in requests:
            sku = request.prompt[0]
            failure = failures.get(sku)
            if failure is None:
                self.answers[request.prompt] = f"{request.prompt} take {request.occurrence}"
                self.permanently_failed_prompts.discard(request.prompt)
            elif failure in PERMANENT_FAILURES and sku not in answered_skus:
                self.permanently_failed_prompts.add(request.prompt)
            elif failure in TRANSIENT_FAILURES:
                self.permanently_failed_prompts.discard(request.prompt)

    def check_the_output(self):
        """Compare the output with the model, and then record the output in the model."""
        rows = self.ws.rows()
        assert [row["id"] for row in rows] == list(self.row_versions), "each input row has one output row, in order"
        content_by_sku = {}
        for row in rows:
            sku = row["id"]
            prompt = self.prompt(sku)
            assert (row["status"] == "ok") == self.is_answered(sku), "a row is ok only if it has a usable answer"
            if prompt in self.answers:
                assert (row["content"], row["stale"]) == (self.answers[prompt], False)
            elif sku in self.content_by_sku:
                earlier_text = self.content_by_sku[sku].text
                assert (row["content"], row["stale"]) == (earlier_text, True), "a failure never removes content"
            if row["content"]:
                answered_prompt = row["content"].split(" take")[0]
                assert answered_prompt in self.answers
                assert answered_prompt[0] == sku
                content_by_sku[sku] = Content(answered_prompt, row["content"])
        self.content_by_sku = content_by_sku
        self.failed_prompts_in_output = {self.prompt(row["id"]) for row in rows if row["status"] == "failed"}
        # If the run stops before it gives up on a transient failure, an earlier permanent failure stays in place.
        self.permanently_failed_prompts |= {
            self.prompt(row["id"]) for row in rows if row["error_code"] in PERMANENT_ERROR_CODES
        }
        # A broken stream is billed, so it becomes a permanent failure if it keeps happening.
        self.permanently_failed_prompts |= {
            self.prompt(row["id"]) for row in rows if "bulkgen retry" in (row["error_message"] or "")
        }

    def check_the_ledger(self):
        ledger = self.ws.ledger()
        requests = self.provider.requests[self.requests_before_ledger :]
        billed = {request.request_id: (request.usage or {}).get("total_tokens") for request in requests}
        recorded = {line["request_id"]: None if line["usage_estimated"] else line["total_tokens"] for line in ledger}
        assert recorded == billed, "the ledger adds up to the bill"
        assert len(ledger) == len(requests), "the ledger has one line for each request"
        status = self.ws.status()
        assert status.requests == len(self.provider.requests)
        if not self.requests_before_ledger:
            assert (status.cost_usd or 0) == pytest.approx(sum(line["cost_usd"] or 0 for line in ledger))


TestPromises = Catalogue.TestCase
TestPromises.settings = settings(max_examples=settings().max_examples // 10, stateful_step_count=25)
