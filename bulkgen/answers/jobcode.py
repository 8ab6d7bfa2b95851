"""A job's tools, schema and check, loaded together so that a fault in any is found before sending."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from bulkgen.answers.examiner import Check, Examiner
from bulkgen.answers.threads import Threads
from bulkgen.answers.tools import Toolbox
from bulkgen.answers.usercode import Loader
from bulkgen.job.settings import Job


class JobCode(NamedTuple):
    toolbox: Toolbox
    examiner: Examiner


@contextmanager
def job_code(job: Job) -> Iterator[JobCode]:
    loader = Loader()
    with closing(Threads()) as threads:
        toolbox = Toolbox(job.tools, loader, threads, job.tool_timeout)
        schema = None
        if job.schema:
            from bulkgen.answers.schema import Schema  # its validator is slow to load

            schema = Schema.read(Path(job.schema))
        check = Check.load(job.check, loader) if job.check else None
        yield JobCode(toolbox, Examiner(schema, check, threads, job.tool_timeout))
