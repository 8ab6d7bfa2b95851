"""Runs a job's validators in order. Planning, sending and `apply` all validate answers through this module."""

from typing import NamedTuple

from bulkgen.cancellation import CancelCheck
from bulkgen.config.pydantic_models import PydanticModel
from bulkgen.config.secrets import TextRedactor
from bulkgen.errors import RunError
from bulkgen.validation.schema import ParsedAnswer, Schema
from bulkgen.validation.validators import PydanticValidator, SchemaValidator, Validator


class ValidationResult(NamedTuple):
    """The result of running an answer through a pipeline."""

    # This is the answer with the validators' corrections, as it should appear in the output.
    text: str
    # This is None if the answer is valid.
    problem: str | None
    # Whether the problem may be this row's alone, and not apply to other rows that share the request.
    is_row_specific: bool = False


class ValidatorPipeline:
    """Passes an answer through each validator in turn, and stops at the first that finds a problem.

    Secrets are removed from problems and errors, which the user's code writes and which are stored.

    To add a kind of validation, subclass `Validator` and give it a position in `_build_validators`.
    """

    def __init__(
        self, schema: Schema | None, model: PydanticModel | None, check: Validator | None, redactor: TextRedactor
    ) -> None:
        self.schema = schema
        self.model = model
        self.check = check
        self._redactor = redactor
        self._validators = self._build_validators()
        # The last validator comes first. This string is stored, and a change to it sends every failed row again.
        fingerprints = [validator.fingerprint for validator in reversed(self._validators) if validator.fingerprint]
        self.fingerprint = " ".join(fingerprints) or None

    @property
    def has_validators(self) -> bool:
        return bool(self._validators)

    async def validate(self, row: bytes | None, text: str) -> ValidationResult:
        """Validate the answer for a pickled input row. Raise RunError if the user's code fails or times out."""
        answer = ParsedAnswer(text, value=text)
        for validator in self._validators:
            try:
                answer = await validator.validate(row, answer)
            except RunError as error:
                self._redactor.redact_exception(error)
                raise
            if answer.problem:
                return self._reject(answer.text, answer.problem, validator)
        return ValidationResult(answer.text, None)

    def validate_blocking(self, row: bytes | None, text: str, check_cancelled: CancelCheck) -> ValidationResult:
        """Do the same as `validate`, for a caller that has no running event loop."""
        answer = ParsedAnswer(text, value=text)
        for validator in self._validators:
            try:
                answer = validator.validate_blocking(row, answer, check_cancelled)
            except RunError as error:
                self._redactor.redact_exception(error)
                raise
            if answer.problem:
                return self._reject(answer.text, answer.problem, validator)
        return ValidationResult(answer.text, None)

    def _reject(self, text: str, problem: str, validator: Validator) -> ValidationResult:
        return ValidationResult(text, self._redactor.redact_content(problem), validator.is_row_specific)

    def _build_validators(self) -> list[Validator]:
        """Return the validators in the order in which they run."""
        validators: list[Validator] = []
        if self.schema:
            validators.append(
                PydanticValidator(self.model, self.schema) if self.model else SchemaValidator(self.schema)
            )
        if self.check:
            validators.append(self.check)
        return validators
