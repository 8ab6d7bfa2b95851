"""Runs a job's validators in order. Planning, sending and `apply` all validate answers through this module."""

from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from bulkgen.cancellation import CancelCheck
from bulkgen.config.pydantic_models import PydanticModel
from bulkgen.config.secrets import TextRedactor
from bulkgen.errors import RowError, RunError
from bulkgen.records import Problem
from bulkgen.validation.schema import ParsedAnswer, Schema
from bulkgen.validation.validators import PydanticValidator, SchemaValidator, ValidationInput, Validator

if TYPE_CHECKING:
    from bulkgen.validation.checks.templates import LoadedChecks
    from bulkgen.validation.escalation import EscalationCondition


class ValidationResult(NamedTuple):
    """The result of running an answer through a pipeline."""

    # This is the answer with the validators' corrections, as it should appear in the output.
    text: str
    # These all come from one validator. The list is empty if the answer is valid.
    problems: list[Problem]
    # Whether the problems may be this row's alone, and not apply to other rows that share the request.
    is_row_specific: bool = False
    # Whether the answer is valid, and `when` sends its row to the second model.
    escalates: bool = False
    # If the row escalates because `when` could not be evaluated, this says why.
    when_error: str = ""

    @property
    def passes(self) -> bool:
        return not (self.problems or self.escalates)

    @property
    def problem(self) -> str | None:
        """Describe all the problems, for a repair or an error message. Return None if the answer is valid."""
        return "\n".join(problem.describe_for_repair() for problem in self.problems) if self.problems else None


class ValidatorPipeline:
    """Passes an answer through each validator in turn, and stops at the first that finds a problem.

    `when` in `[escalate]` comes last. It is not in the fingerprint, because it cannot make a row fail.

    Secrets are removed from problems and errors, which the user's code writes and which are stored.

    To add a kind of validation, subclass `Validator` and give it a position in `_build_validators`.
    """

    def __init__(
        self,
        schema: Schema | None,
        model: PydanticModel | None,
        checks: "LoadedChecks | None",
        check: Validator | None,
        redactor: TextRedactor,
        when: "EscalationCondition | None" = None,
    ) -> None:
        self.when = when
        self.schema = schema
        self.model = model
        self.checks = checks
        self.check = check
        self._redactor = redactor
        self._validators = self._build_validators()
        # The last validator comes first. This string is stored, and a change to it sends every failed row again.
        fingerprints = [validator.fingerprint for validator in reversed(self._validators) if validator.fingerprint]
        self.fingerprint = " ".join(fingerprints) or None
        self.needs_row = bool(when and when.needs_row) or any(validator.needs_row for validator in self._validators)
        self.is_row_specific = any(validator.is_row_specific for validator in self._validators)
        self.needs_request = any(validator.needs_request for validator in self._validators)

    @property
    def has_validators(self) -> bool:
        return bool(self._validators or self.when)

    async def validate(self, given: ValidationInput, text: str) -> ValidationResult:
        """Validate the answer for a pickled input row. Raise RunError if the user's code fails or times out."""
        answer = ParsedAnswer(text, value=text)
        for validator in self._validators:
            try:
                answer = _overrule(given, await validator.validate(given, answer))
            except RunError as error:
                self._redactor.redact_exception(error)
                raise
            if answer.problem or answer.problems:
                return self._reject(answer, validator)
        return self._accept(given, answer)

    def validate_blocking(self, given: ValidationInput, text: str, check_cancelled: CancelCheck) -> ValidationResult:
        """Do the same as `validate`, for a caller that has no running event loop."""
        answer = ParsedAnswer(text, value=text)
        for validator in self._validators:
            try:
                answer = _overrule(given, validator.validate_blocking(given, answer, check_cancelled))
            except RunError as error:
                self._redactor.redact_exception(error)
                raise
            if answer.problem or answer.problems:
                return self._reject(answer, validator)
        return self._accept(given, answer)

    def _accept(self, given: ValidationInput, answer: ParsedAnswer) -> ValidationResult:
        when = self.when
        if not when or given.is_escalated or given.is_editors_text:
            return ValidationResult(answer.text, [])
        try:
            return ValidationResult(answer.text, [], when.needs_row, when.is_true_for(given, answer))
        except RowError as error:
            # One odd answer or cell must not stop the job, and an answer that cannot be tested is not trusted.
            return ValidationResult(answer.text, [], when.needs_row, True, self._redactor.redact_content(str(error)))

    def _reject(self, answer: ParsedAnswer, validator: Validator) -> ValidationResult:
        problems = answer.problems or [Problem(validator.rule, answer.problem or "")]
        redact = self._redactor.redact_content
        redacted = [structs.replace(problem, message=redact(problem.message)) for problem in problems]
        return ValidationResult(answer.text, redacted, validator.is_row_specific and not answer.applies_to_all_rows)

    def _build_validators(self) -> list[Validator]:
        """Return the validators in the order in which they run."""
        validators: list[Validator] = []
        if self.schema:
            validators.append(
                PydanticValidator(self.model, self.schema) if self.model else SchemaValidator(self.schema)
            )
        if self.checks:
            from bulkgen.validation.checks.validator import ChecksValidator  # Only a job with checks loads the rules.

            validators.append(ChecksValidator(self.checks, self.schema))
        if self.check:
            validators.append(self.check)
        return validators


def _overrule(given: ValidationInput, answer: ParsedAnswer) -> ParsedAnswer:
    """Let an editor's text pass the rules that an editor may overrule."""
    if not (answer.problems and given.is_editors_text):
        return answer
    binding = tuple(problem for problem in answer.problems if not problem.editor_may_overrule)
    return structs.replace(answer, problems=binding)
