"""The validators that an answer passes through: the JSON Schema, the Pydantic model and the user's Python check."""

import inspect
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec import Struct

from bulkgen.cancellation import CancelCheck, never_cancelled
from bulkgen.config.pydantic_models import PydanticModel
from bulkgen.config.threads import CaughtError, UserCodeExecutor
from bulkgen.config.user_code import CodeLoader, format_user_error, function_name, source_digest, source_file
from bulkgen.errors import JobError, RunError
from bulkgen.io.columns import find_column
from bulkgen.records import PYTHON_CHECK_RULE, SCHEMA_RULE, Conversation, Json, Problem, Request
from bulkgen.text import fix_surrogates, make_json_safe, to_json_text
from bulkgen.validation.model_answers import ModelAnswer, dump_instance
from bulkgen.validation.schema import ParsedAnswer, Schema


class RowValues(Struct, gc=False):
    """What the validators need from an input row. It is pickled during the scan, and travels with the row's request."""

    # The row that a Python check receives.
    cells: Json | None = None
    # The rendered entries of each check whose templates use columns. They are None where they cannot be known.
    checks: Sequence[tuple[str, ...] | None] = ()
    # The cells that `when` in `[escalate]` reads.
    when_cells: Json = {}


def load_row_values(pickled: bytes) -> RowValues:
    values: RowValues = pickle.loads(pickled)
    return values


class ValidationInput(Struct, frozen=True, gc=False):
    """What an answer was made from. A part is None if it is lost, or if no validator of the job needs it."""

    # The `RowValues` stay pickled, so that only the validators that read them pay for loading them.
    row: bytes | None = None
    # The request that the text answers. For a stale text, that is not the one that the row renders to today.
    request: Request | None = None
    # The tool turns and repairs that led to the answer. An editor's text and a restored one have lost theirs.
    conversation: Conversation | None = None
    # Whether an editor wrote or approved the text, which overrules the rules that can be wrong.
    is_editors_text: bool = False
    # The problems of the text's latest verdict. A rule whose source is lost repeats its own.
    earlier_problems: tuple[Problem, ...] = ()
    # Whether the answer is the second model's, to which `when` in `[escalate]` is not applied.
    is_escalated: bool = False


class Validator(ABC):
    """One stage of a `ValidatorPipeline`.

    A validator receives the answer as the earlier stages left it. It returns the answer, perhaps corrected, with its
    `problem` or its `problems` set if the answer is invalid.
    """

    # This is the rule under which a `problem` is recorded.
    rule = SCHEMA_RULE
    # This is a hash of the validator's rules. A failed row is sent again when it changes. It is None if the rules are
    # already part of the request hash.
    fingerprint: str | None = None
    # This is true if the result depends on the row, so that rows which share a request may get different results.
    is_row_specific = False
    # These say which parts of `ValidationInput` the validator reads. The conversation comes with the request.
    needs_row = False
    needs_request = False

    @abstractmethod
    def validate_blocking(
        self, given: ValidationInput, answer: ParsedAnswer, check_cancelled: CancelCheck
    ) -> ParsedAnswer:
        """Validate an answer, for a caller that has no running event loop."""

    async def validate(self, given: ValidationInput, answer: ParsedAnswer) -> ParsedAnswer:
        """Validate an answer on the event loop. A validator that can take long must override this."""
        return self.validate_blocking(given, answer, never_cancelled)


class SchemaValidator(Validator):
    """Extracts the JSON from an answer, and validates it against a JSON Schema."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema

    def validate_blocking(
        self, given: ValidationInput, answer: ParsedAnswer, check_cancelled: CancelCheck
    ) -> ParsedAnswer:
        return self._schema.parse_answer(answer.text)


class PydanticValidator(Validator):
    """Extracts the JSON from an answer, and runs the validators of a Pydantic model, which may change its fields.

    The JSON must fit the model's schema either as it came or as the validators leave it, because they may mend it.
    """

    def __init__(self, model: PydanticModel, schema: Schema) -> None:
        self._model = model
        self._schema = schema
        self.fingerprint = model.source_digest

    def validate_blocking(
        self, given: ValidationInput, answer: ParsedAnswer, check_cancelled: CancelCheck
    ) -> ParsedAnswer:
        parsed = self._schema.parse_answer(answer.text)
        if parsed.problem and parsed.value is None:
            return parsed
        try:
            instance, problem = self._model.validate(parsed.text)
            if problem and not parsed.problem:
                # The schema asks for a field with an `AliasPath` by its name, which the model does not read by default.
                instance, problem = self._model.validate(parsed.text, by_name=True)
        except RunError:
            if parsed.problem:  # A validator does not have to cope with a value that the schema forbids.
                return parsed
            raise
        if problem:
            return ParsedAnswer(parsed.text, parsed.value, parsed.problem or problem)
        try:
            value = make_json_safe(dump_instance(instance))
        except ValueError as error:
            advice = "Fix it and run again: no answer is lost."
            raise RunError(f"{type(instance).__name__} cannot be written as JSON: {error}\n{advice}") from error
        if parsed.problem and self._schema.count_errors(value):
            return parsed
        # The answer keeps its original formatting unless a field has changed.
        text = parsed.text if value == parsed.value and not parsed.problem else to_json_text(value)
        return ParsedAnswer(text, ModelAnswer(instance, value) if isinstance(value, dict) else value)


class PythonCheckValidator(Validator):
    """Calls the user's `check(row, answer)`, which returns None or a description of the problem.

    If the check raises, times out or returns anything else, this raises RunError, because the answer may be fine.
    """

    rule = PYTHON_CHECK_RULE
    is_row_specific = True
    needs_row = True

    def __init__(self, reference: Any, loader: CodeLoader, executor: UserCodeExecutor, timeout_s: float) -> None:
        self._function = loader.load(reference)
        self._name = function_name(reference)
        self._file = source_file(reference)
        self._executor = executor
        self._timeout_s = timeout_s
        try:
            inspect.signature(self._function).bind("row", "answer")
        except TypeError:
            raise JobError(f"{self._name} must take two arguments: the row and the answer.") from None
        self.fingerprint = source_digest(reference)

    def validate_blocking(
        self, given: ValidationInput, answer: ParsedAnswer, check_cancelled: CancelCheck
    ) -> ParsedAnswer:
        if not given.row:
            return answer
        try:
            result = self._executor.call_blocking(self._bind(given.row, answer), self._timeout_s, check_cancelled)
        except TimeoutError:
            raise self._timeout_error() from None
        return self._apply_result(answer, result)

    async def validate(self, given: ValidationInput, answer: ParsedAnswer) -> ParsedAnswer:
        if not given.row:
            return answer
        try:
            result = await self._executor.call(self._bind(given.row, answer), self._timeout_s)
        except TimeoutError:
            raise self._timeout_error() from None
        return self._apply_result(answer, result)

    def _bind(self, row: bytes, answer: ParsedAnswer) -> Callable[[], Any]:
        return partial(self._function, RowDict(load_row_values(row).cells or {}), answer.value)

    def _apply_result(self, answer: ParsedAnswer, result: Any) -> ParsedAnswer:
        if result is None:
            return answer
        if isinstance(result, CaughtError):
            details = format_user_error(result.error, self._file)
            raise RunError(f"The check failed at {details}\nFix it and run again: no answer is lost.")
        if not isinstance(result, str):
            raise RunError(
                f"{self._name} in {self._file} returned {result!r:.60}. It must return None, or the problem in words."
            )
        return ParsedAnswer(answer.text, answer.value, fix_surrogates(result) or None)

    def _timeout_error(self) -> RunError:
        return RunError(f"{self._name} took over {self._timeout_s:g} s. Fix it, or raise tool_timeout.")


class RowDict(dict[str, Any]):
    """The row that a check receives. Like a template, it finds a column regardless of case or spacing."""

    def __missing__(self, name: str) -> Any:
        column = find_column(name, self)
        if column is None:
            raise KeyError(name)
        return self[column]

    def get(self, name: str, default: Any = None) -> Any:
        column = find_column(name, self)
        return default if column is None else self[column]
