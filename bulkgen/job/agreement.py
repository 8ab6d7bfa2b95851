"""Settings that are each sound, and wrong together."""

import math

from bulkgen.errors import JobError
from bulkgen.job.settings import Job

MOST_COMBINATIONS = 10_000


def require_agreement(job: Job) -> None:
    if job.workers and not job.ray:
        raise JobError("workers counts Ray actors. Add --ray auto, or use --concurrency for requests in flight.")
    if job.id and job.group:
        raise JobError("A group's value is its id, so id and group do not go together. Remove id.")
    if job.samples and "sample" in job.each:
        raise JobError('samples makes the column "sample". Give [each] another name.')
    if both := job.data.keys() & job.dimensions.keys():
        raise JobError(f'"{min(both)}" is both in [data] and in [each]. Rename one of them.')
    combinations = math.prod(len(each) for each in job.dimensions.values() if not isinstance(each, str))
    if combinations > MOST_COMBINATIONS:
        raise JobError(
            f"[each] and samples make {combinations:,} rows of each row. The limit is {MOST_COMBINATIONS:,}."
        )
