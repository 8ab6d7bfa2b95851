"""The validator of `[checks]`, which finds the parts of an answer that each rule applies to."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import structs

from bulkgen.cancellation import CancelCheck
from bulkgen.errors import JobError
from bulkgen.prompts.request import content_text
from bulkgen.records import Problem, Request, digest
from bulkgen.text import to_json_text
from bulkgen.validation.checks.table import Check, FieldNames
from bulkgen.validation.checks.templates import LoadedChecks, build_row_rule, build_rule
from bulkgen.validation.model_answers import ModelAnswer, with_corrections
from bulkgen.validation.rules import Finding, InvalidSettingError, Rule
from bulkgen.validation.schema import ParsedAnswer, Schema
from bulkgen.validation.validators import ValidationInput, Validator, load_row_values

# A long list could otherwise make a repair message of any length.
MAX_PROBLEMS_PER_CHECK = 20
SETTING_DIGEST_LENGTH = 8

# The keys and indexes that lead from the top of an answer to a value.
Location = tuple[str | int, ...]


class _Part(NamedTuple):
    location: Location
    value: Any


class ChecksValidator(Validator):
    """Applies all of a job's checks to an answer, and reports every problem that they find."""

    def __init__(self, loaded: LoadedChecks, schema: Schema | None) -> None:
        self._schema = schema
        self._checks = [(check, _build_fixed_rule(check)) for check in loaded.checks]
        self._row_check_names = loaded.row_check_names
        self.fingerprint = loaded.fingerprint
        self.needs_row = loaded.uses_columns
        self.is_row_specific = loaded.uses_columns
        self.needs_request = any(check.reads_request for check in loaded.checks)

    def validate_blocking(
        self, given: ValidationInput, answer: ParsedAnswer, check_cancelled: CancelCheck
    ) -> ParsedAnswer:
        rules, problems = self._find_rules(given)
        if self._schema:
            answer = self._correct_json(rules, answer, self._schema)
            if answer.problem:
                return answer
            for check, rule in rules:
                problems += _check_json(check, rule, answer.value)
            text = answer.text
            value = answer.value
        else:
            text = answer.text
            for _, rule in rules:
                text = rule.correct(text)
            for check, rule in rules:
                for finding in rule.check(text):
                    problems.append(_to_problem(check, finding))
            value = text
        if not problems:
            return ParsedAnswer(text, value)
        applies_to_all_rows = not any(problem.rule in self._row_check_names for problem in problems)
        if given.row and not applies_to_all_rows:
            problems = self._add_setting_digests(problems, given.row)
        return ParsedAnswer(text, value, None, tuple(problems), applies_to_all_rows)

    def _add_setting_digests(self, problems: list[Problem], row: bytes) -> list[Problem]:
        """Record what the row's columns made each check ask for, so that a later run can tell if that has changed."""
        names = [check.name for check, _ in self._checks if check.templates]
        settings = zip(names, load_row_values(row).checks, strict=True)
        digests = {name: digest(entries)[:SETTING_DIGEST_LENGTH] for name, entries in settings if entries is not None}
        return [
            structs.replace(problem, setting_digest=digests[problem.rule]) if problem.rule in digests else problem
            for problem in problems
        ]

    def _find_rules(self, given: ValidationInput) -> tuple[list[tuple[Check, Rule]], list[Problem]]:
        """Return the rules for one answer, and the earlier problems of the checks that can no longer be repeated."""
        row_entries = iter(load_row_values(given.row).checks if self.needs_row and given.row else ())
        rules = []
        earlier_problems: list[Problem] = []
        for check, fixed_rule in self._checks:
            rule = fixed_rule
            if rule is None:
                source = next(row_entries, None) if check.templates else _find_sources(given)
                if source is None:
                    earlier_problems += [problem for problem in given.earlier_problems if problem.rule == check.name]
                elif isinstance(source, tuple):
                    rule = build_row_rule(check.key, check.setting, source)
                else:
                    rule = check.rule_class(source)
            if rule and (self._schema or not check.field):
                rules.append((check, rule))
        return rules, earlier_problems

    def _correct_json(self, rules: list[tuple[Check, Rule]], answer: ParsedAnswer, schema: Schema) -> ParsedAnswer:
        """Return the answer with the rules' corrections, and with a problem if the schema does not accept those."""
        value = answer.value
        corrections: dict[str, str] = {}
        for check, rule in rules:
            if type(rule).correct is Rule.correct:
                continue
            for part in _find_parts(value, check.field):
                strings = [leaf for leaf in _find_leaves(part, check.exempt_fields) if isinstance(leaf.value, str)]
                # A correction of several joined strings could not be put back into them.
                if len(strings) == 1 and (corrected := rule.correct(strings[0].value)) != strings[0].value:
                    corrections[strings[0].value] = corrected
                    value = _replace(value, strings[0].location, corrected)
        if not corrections:
            return answer
        text = to_json_text(value)
        if schema.count_errors(value) > schema.count_errors(_copy(answer.value)):
            return ParsedAnswer(answer.text, answer.value, schema.parse_answer(text).problem)
        if isinstance(answer.value, ModelAnswer):
            value = with_corrections(answer.value, value, corrections)
        return ParsedAnswer(text, value)


def _build_fixed_rule(check: Check) -> Rule | None:
    """Return the rule of a check that is the same for every row, and None for any other check."""
    if check.templates or check.reads_request:
        return None
    try:
        return build_rule(check.key, check.setting)
    except InvalidSettingError as error:
        raise JobError(f"{check.label}: {error}.") from None


def _find_sources(given: ValidationInput) -> list[str] | None:
    """Return the system text, the last user message and the tool results, or None if any of them may be lost."""
    request = given.request
    if request is None or (given.conversation is None and _may_call_tools(request)):
        return None
    sources = []
    last_user_content = None
    for message in request.messages:
        if message["role"] == "user":
            last_user_content = message.get("content")
        elif message["role"] in ("system", "developer", "tool"):
            sources.append(content_text(message.get("content")))
    sources.append(content_text(last_user_content))
    if given.conversation:
        results = (message for message in given.conversation.messages if message.get("role") == "tool")
        sources += [content_text(message.get("content")) for message in results]
    return sources


def _may_call_tools(request: Request) -> bool:
    return bool(request.params.get("tools"))


def _check_json(check: Check, rule: Rule, value: Any) -> list[Problem]:
    """Return the problems that one rule finds in the JSON of an answer."""
    problems = []
    for part in _find_parts(value, check.field):
        if _is_exempt(part.location, check.exempt_fields):
            continue
        leaves = list(_find_leaves(part, check.exempt_fields))
        findings: list[tuple[Location, Finding]] = []
        if rule.applies_to_each_string:
            for location, leaf in leaves:
                if isinstance(leaf, str):
                    findings += [(location, finding) for finding in rule.check(leaf)]
                elif type(leaf) in (int, float):
                    findings += [(location, finding) for finding in rule.check_number(leaf)]
        elif check.field and not isinstance(part.value, str | dict):
            findings += [(part.location, finding) for finding in rule.check(to_json_text(part.value))]
        else:
            text = " ".join(leaf for _, leaf in leaves if isinstance(leaf, str))
            findings += [(part.location, finding) for finding in rule.check(rule.correct(text))]
        for location, finding in findings:
            if location != check.field:
                place = f"In {_format_location(location)}: "
            elif isinstance(part.value, dict | list):
                place = "In all the strings together: "
            else:
                place = ""
            problems.append(_to_problem(check, finding, place))
    return problems[:MAX_PROBLEMS_PER_CHECK]


def _to_problem(check: Check, finding: Finding, place: str = "") -> Problem:
    may_overrule = check.rule_class.editor_may_overrule
    return Problem(check.name, place + finding.message, may_overrule, finding.excerpts, finding.advice)


def _find_parts(value: Any, field: FieldNames) -> Iterator[_Part]:
    """Yield the values of a field that are not null. Each item of a list is one, unless it is the whole answer."""
    pending = [(_Part((), value), field)]
    while pending:
        part, names = pending.pop()
        location, current = part
        if field and isinstance(current, list):
            pending += [(_Part((*location, index), item), names) for index, item in reversed(list(enumerate(current)))]
        elif names:
            if isinstance(current, dict) and names[0] in current:
                pending.append((_Part((*location, names[0]), current[names[0]]), names[1:]))
        elif current is not None:
            yield part


def _find_leaves(part: _Part, exempt_fields: tuple[FieldNames, ...]) -> Iterator[_Part]:
    """Yield the strings, numbers and other plain values in a part of an answer, in their order."""
    pending = [part]
    while pending:
        current = pending.pop()
        location, value = current
        if exempt_fields and _is_exempt(location, exempt_fields):
            continue
        if isinstance(value, dict):
            # A field of a `ModelAnswer` may be called "items".
            pending += [_Part((*location, key), item) for key, item in reversed(dict.items(value))]
        elif isinstance(value, list):
            pending += [_Part((*location, index), item) for index, item in reversed(list(enumerate(value)))]
        else:
            yield current


def _is_exempt(location: Location, exempt_fields: tuple[FieldNames, ...]) -> bool:
    return bool(exempt_fields) and tuple(key for key in location if isinstance(key, str)) in exempt_fields


def _replace(value: Any, location: Location, text: str) -> Any:
    """Return a copy of a JSON value that has this text at the location."""
    if not location:
        return text
    copy = _copy(value)
    parent = copy
    for key in location[:-1]:
        parent[key] = _copy(parent[key])
        parent = parent[key]
    parent[location[-1]] = text
    return copy


def _copy(value: Any) -> Any:
    """Return a shallow copy of a JSON value, as a plain dict or list."""
    if isinstance(value, dict):
        return dict(dict.items(value))
    return list(value) if isinstance(value, list) else value


def _format_location(location: Location) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in location).removeprefix(".")
