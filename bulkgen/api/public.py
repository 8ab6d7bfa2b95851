"""The names that `bulkgen` offers."""

from bulkgen.api.running import arun, run
from bulkgen.api.summary import Summary
from bulkgen.errors import BulkgenError, JobError, LockedError

__all__ = ["BulkgenError", "JobError", "LockedError", "Summary", "arun", "run"]
