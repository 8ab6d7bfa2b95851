"""The two ways in which a run is done with a row, and the patterns of failure that point to the job."""

from collections import Counter

from msgspec import structs

from bulkgen.providers.reply import Fault, FaultKind
from bulkgen.records import GAVE_UP, Verdict
from bulkgen.send import stops
from bulkgen.send.context import Sitting
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.work_item import WorkItem

# This many rows that fail alike before any is answered.
ALL_FAILING_ROWS = 20
# This many new rows in a row that get the same 4xx, in any job.
REFUSED_IN_A_ROW = 50


class Endings:
    def __init__(self, sitting: Sitting, *, has_answers: bool) -> None:
        self._sitting, self._progress = sitting, sitting.progress
        # The job has had a good answer, and this run has.
        self.has_answers, self.has_succeeded = has_answers, False
        self._failures: Counter[str] = Counter()
        # The latest rows, all refused with one code and with no answer between them.
        self._refused: list[tuple[WorkItem, Verdict]] = []
        self._account_s_code: str | None = None

    def succeed(self, item: WorkItem, endpoint: Endpoint) -> None:
        """The journal needs no word of it: the attempt, and any verdict, say it all."""
        self._progress.done += 1
        self.has_answers = self.has_succeeded = True
        if self._refused:  # refusals come back sooner than answers, so it is the order of leaving that counts
            self._refused = [each for each in self._refused if each[0].latest_attempt > item.latest_attempt]
        endpoint.limiter.trust()

    def fail(self, item: WorkItem, fault: Fault, http_status: int | None = None) -> None:
        sitting = self._sitting
        stands = fault.kind is FaultKind.ROW_FAILURE and fault.code != self._account_s_code
        if item.planned.renews:
            sitting.observer.warn(f"Row {item.id} keeps its answer, since renewing it failed as {fault.code}.")
        elif stands or not item.failure_stands:
            latest = item.latest_attempt or sitting.cost_tracker.latest_attempt
            verdict = Verdict(latest, GAVE_UP, sitting.run.number, sitting.run.preview_run, fault.code, fault.message)
            if stands:
                verdict.rules = sitting.rules.behind(fault.code, item.max_tokens)
            sitting.writer.judged(item.concerns, item.planned.request, verdict)
            if stands and 400 <= (http_status or 0) < 500 and not item.planned.has_failed:
                self._note_refusal(item, verdict, fault)
        self._progress.done += 1
        self._progress.failed += 1
        self._failures[fault.code] += 1
        if not self.has_answers and self._failures[fault.code] >= ALL_FAILING_ROWS:
            sitting.stop_controller.halt(stops.for_all_failing("Every row so far", fault))

    def _note_refusal(self, item: WorkItem, verdict: Verdict, fault: Fault) -> None:
        """So many alike are likely about the account, so their failures do not stand."""
        if self._refused and self._refused[-1][1].code != verdict.code:
            self._refused.clear()
        self._refused.append((item, verdict))
        if len(self._refused) >= REFUSED_IN_A_ROW:
            for refused, standing in self._refused:
                self._sitting.writer.judged(
                    refused.concerns, refused.planned.request, structs.replace(standing, rules="")
                )
            self._account_s_code = fault.code
            self._sitting.stop_controller.halt(stops.for_all_failing(f"{REFUSED_IN_A_ROW} rows in a row", fault))
