"""A batch runner for LLM chat completions. The names here are the whole public interface."""

from typing import TYPE_CHECKING

__all__ = ["BulkgenError", "JobError", "LockedError", "Summary", "arun", "run"]

if TYPE_CHECKING:
    from bulkgen.api.public import BulkgenError, JobError, LockedError, Summary, arun, run
else:

    def __getattr__(name: str) -> object:
        """They are loaded on first use, so that the command reaches its handling of Ctrl-C at once."""
        if name not in __all__:
            raise AttributeError(f"module 'bulkgen' has no attribute {name!r}")
        from bulkgen.api import public

        return getattr(public, name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
