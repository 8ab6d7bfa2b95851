"""A batch runner for LLM chat completions. The names in this module are the whole public interface."""

from typing import TYPE_CHECKING

__all__ = [
    "ApplyResult",
    "BulkgenError",
    "Comparison",
    "Job",
    "JobError",
    "LockedError",
    "PlanResult",
    "Preview",
    "PruneResult",
    "RowDetails",
    "RunInfo",
    "Status",
    "Summary",
    "UndoResult",
    "arun",
    "compare",
    "run",
]

if TYPE_CHECKING:
    from bulkgen.api.job import Job, arun, compare, run
    from bulkgen.errors import BulkgenError, JobError, LockedError
    from bulkgen.results import (
        ApplyResult,
        Comparison,
        PlanResult,
        Preview,
        PruneResult,
        RowDetails,
        RunInfo,
        Status,
        Summary,
        UndoResult,
    )

    __version__: str
else:

    def __getattr__(name: str) -> object:
        """Import a public name on first use, so that the command line starts to handle Ctrl-C without delay."""
        if name == "__version__":
            from importlib.metadata import version

            return version("bulkgen")
        if name not in __all__:
            raise AttributeError(f"module 'bulkgen' has no attribute {name!r}")
        from bulkgen import errors, results
        from bulkgen.api import job

        return next(getattr(module, name) for module in (errors, results, job) if hasattr(module, name))

    def __dir__() -> list[str]:
        return [*globals(), *__all__, "__version__"]
