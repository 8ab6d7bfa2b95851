"""From a job to its checked survey, for the commands that look at rows without running them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bulkgen.events import Observer
from bulkgen.job.settings import Job
from bulkgen.journal.journal import Journal
from bulkgen.plan.brief import briefing
from bulkgen.plan.preflight import check_job
from bulkgen.plan.shortcuts import Fingerprint
from bulkgen.plan.survey import Survey, surveying


@contextmanager
def surveyed(
    job: Job, journal: Journal, heed_stops: Callable[[], None], observer: Observer, *, renders_all: bool
) -> Iterator[Survey]:
    with briefing(job, journal, heed_stops) as brief:
        fingerprint = Fingerprint(brief, journal.memory())
        with surveying(brief, fingerprint, journal, heed_stops, renders_all=renders_all) as survey:
            check_job(brief, survey.scanned, observer)
            yield survey
