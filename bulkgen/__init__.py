"""A batch runner for LLM chat completions. The names here are the whole public interface."""

from bulkgen.api import arun, run
from bulkgen.errors import BulkgenError, JobError, LockedError
from bulkgen.summary import Summary

__all__ = ["BulkgenError", "JobError", "LockedError", "Summary", "arun", "run"]
