"""Judges an answer's text by the job's schema, and then by its check."""

import inspect
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from bulkgen.config.pydantic_models import Model
from bulkgen.config.threads import Raised, Threads
from bulkgen.config.user_code import Loader, describe, file_of, name_of, source_digest
from bulkgen.errors import JobError, RunError
from bulkgen.io.columns import find_column
from bulkgen.runtime import CancelCheck
from bulkgen.text import fix_surrogates
from bulkgen.validation.schema import Schema


class ValidationResult(NamedTuple):
    # The answer as it should be published.
    text: str
    problem: str | None
    # The problem is the check's, and so may be this row's alone. The schema's is every row's.
    is_by_check: bool = False


class CheckedRow(dict[str, Any]):
    """The row that a check gets. Like a template, it finds a column whatever its case or spacing."""

    def __missing__(self, name: str) -> Any:
        if (column := find_column(name, self)) is None:
            raise KeyError(name)
        return self[column]

    def get(self, name: str, default: Any = None) -> Any:
        column = find_column(name, self)
        return default if column is None else self[column]


class Fields(dict[str, Any]):
    """The answer that a check gets under a Pydantic model, whose fields may also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Check(NamedTuple):
    # As the job gives it: FILE:FUNCTION, or the function.
    reference: Any
    function: Callable[..., Any]
    digest: str

    @classmethod
    def load(cls, reference: Any, loader: Loader) -> "Check":
        function = loader.function(reference)
        try:
            inspect.signature(function).bind("row", "answer")
        except TypeError:
            raise JobError(f"{name_of(reference)} must take two arguments: the row and the answer.") from None
        return cls(reference, function, source_digest(reference))


class ValidatorPipeline:
    """`row` is always the pickled input row. A check that raises or hangs is a RunError, and no verdict."""

    def __init__(
        self, schema: Schema | None, model: Model | None, check: Check | None, threads: Threads, timeout_s: float
    ) -> None:
        self.schema, self.model, self.check = schema, model, check
        self._threads, self._timeout_s = threads, timeout_s
        # Of the code that judges.
        self.digest = " ".join(each.digest for each in (check, model) if each) or None

    @property
    def has_rules(self) -> bool:
        return bool(self.schema or self.check)

    async def validate(self, row: bytes | None, text: str) -> ValidationResult:
        examined, checking = self._by_schema(row, text)
        if checking is None:
            return examined
        try:
            return self._by_check(examined, await self._threads.call(checking, self._timeout_s))
        except TimeoutError:
            raise self._too_slow() from None

    def validate_blocking(self, row: bytes | None, text: str, check_cancelled: CancelCheck) -> ValidationResult:
        """`examine`, for where no loop is running."""
        examined, checking = self._by_schema(row, text)
        if checking is None:
            return examined
        try:
            return self._by_check(examined, self._threads.wait(checking, self._timeout_s, check_cancelled))
        except TimeoutError:
            raise self._too_slow() from None

    def _by_schema(self, row: bytes | None, text: str) -> tuple[ValidationResult, Callable[[], Any] | None]:
        """With the call of the check, if that is still to be made."""
        answer: Any = text
        problem = None
        if self.schema:
            text, answer, problem = self.schema.find(text)
        if self.schema and self.model and not problem:
            validated, problem = self.model.validate(text)
            if (fields := self.schema.fields_in(validated)) is not None:
                if fields != answer:
                    text = validated
                answer = Fields(fields)
        if problem or not (self.check and row):
            return ValidationResult(text, problem), None
        return ValidationResult(text, None), partial(self.check.function, CheckedRow(pickle.loads(row)), answer)

    def _by_check(self, examined: ValidationResult, said: Any) -> ValidationResult:
        if said is None:
            return examined
        assert self.check
        file, name = file_of(self.check.reference), name_of(self.check.reference)
        if isinstance(said, Raised):
            raise RunError(
                f"The check failed at {describe(said.error, file)}\nMend it and run again: no answer is lost."
            )
        if not isinstance(said, str):
            raise RunError(f"{name} in {file} returned {said!r:.60}. It must return None, or the problem in words.")
        return ValidationResult(examined.text, fix_surrogates(said) or None, is_by_check=True)

    def _too_slow(self) -> RunError:
        assert self.check
        return RunError(
            f"{name_of(self.check.reference)} took over {self._timeout_s:g} s. Mend it, or raise tool_timeout."
        )
