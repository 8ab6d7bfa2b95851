"""A batch runner for LLM chat completions. The names here are the whole public interface."""

from bulkgen.api import arun, run
from bulkgen.core.errors import BulkgenError, JobError, LockedError
from bulkgen.core.summary import Summary

__all__ = ["BulkgenError", "JobError", "LockedError", "Summary", "arun", "run"]
