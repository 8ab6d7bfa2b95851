"""A job's tools, schema and check, loaded together so that a fault in any is found before sending."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from bulkgen.answers.examiner import Check, Examiner
from bulkgen.answers.models import Model
from bulkgen.answers.threads import Threads
from bulkgen.answers.tools import Toolbox
from bulkgen.answers.usercode import Loader, source_digest
from bulkgen.job.settings import Job
from bulkgen.text import mend_all

if TYPE_CHECKING:
    from bulkgen.answers.schema import Schema


class JobCode(NamedTuple):
    toolbox: Toolbox
    examiner: Examiner


@contextmanager
def job_code(job: Job) -> Iterator[JobCode]:
    loader = Loader()
    with closing(Threads()) as threads:
        toolbox = Toolbox(job.tools, loader, threads, job.tool_timeout)
        model = Model(loader.function(job.schema), source_digest(job.schema)) if job.has_model else None
        check = Check.load(job.check, loader) if job.check else None
        examiner = Examiner(_schema_of(job, model), model, check, threads, job.tool_timeout)
        yield JobCode(toolbox, examiner)


def _schema_of(job: Job, model: Model | None) -> "Schema | None":
    if job.schema is None:
        return None
    from bulkgen.answers.schema import Schema  # its validator is slow to load

    if model:
        return Schema(model.document, may_close=True)
    if isinstance(job.schema, dict):
        return Schema.checked(mend_all(job.schema), "schema", b"")
    return Schema.read(Path(job.schema))
