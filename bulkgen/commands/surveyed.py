"""From a job to its checked survey, for the commands that look at rows without running them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bulkgen.config.settings import JobConfig
from bulkgen.plan.fingerprint import Fingerprint
from bulkgen.plan.planner import Plan, build_plan
from bulkgen.plan.preflight import check_job
from bulkgen.plan.prepare import prepare_job
from bulkgen.runtime import Observer
from bulkgen.state.journal import Journal


@contextmanager
def checked_plan(
    config: JobConfig, journal: Journal, check_cancelled: Callable[[], None], observer: Observer, *, renders_all: bool
) -> Iterator[Plan]:
    with prepare_job(config, journal, check_cancelled) as prepared:
        fingerprint = Fingerprint(prepared, journal.state())
        with build_plan(prepared, fingerprint, journal, check_cancelled, renders_all=renders_all) as plan:
            check_job(prepared, plan.input_summary, observer)
            yield plan
