"""Loads a job's JSON Schema, and uses it to extract and validate the JSON in an answer."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from bulkgen.errors import JobError
from bulkgen.records import SCHEMA_RULE, Json, Problem
from bulkgen.text import make_json_safe, shorten, to_json_text
from bulkgen.validation.json_search import JsonSearch

MAX_REPORTED_ERRORS = 5
# The values of these keywords map names to schemas.
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
# The values of these keywords are data, even if they look like schemas.
DATA_KEYWORDS = ("enum", "const", "default", "examples")

_decode_json = msgspec.json.Decoder().decode


class ParsedAnswer(msgspec.Struct, frozen=True, gc=False):
    """An answer's text, the value that it stands for, and what is wrong with it.

    Each validator makes one for every answer, and a Struct is much cheaper to create than a NamedTuple.
    """

    text: str
    value: Any
    # This is sent to the model in a repair message. It is None for a valid answer.
    problem: str | None = None
    # A validator that has several rules sets this instead of `problem`.
    problems: tuple[Problem, ...] = ()
    # A validator that reads the row sets this if none of the problems depends on it.
    applies_to_all_rows: bool = False


class Schema:
    """A compiled JSON Schema for a job's answers."""

    def __init__(self, document: Json, *, is_from_model: bool = False) -> None:
        import jsonschema_rs  # This is slow to import.

        self.document = document
        # If this is set, a request may forbid additional properties in order to qualify for a provider's strict mode.
        self.may_forbid_extra_properties = is_from_model
        self._is_from_model = is_from_model
        self._validator = jsonschema_rs.validator_for(document, offline=True, validate_formats=True)

    @classmethod
    def from_file(cls, path: Path) -> "Schema":
        """Load a schema from a JSON file. Raise JobError if it is unreadable or invalid."""
        try:
            source = path.read_bytes()
            document = make_json_safe(json.loads(source))
        except OSError as error:
            raise JobError(f"The schema {path} cannot be read: {error.strerror}.") from None
        except json.JSONDecodeError as error:
            raise JobError(f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}.") from None
        except (UnicodeError, RecursionError):
            raise JobError(f"{path} is not JSON text. Save it as UTF-8.") from None
        return cls.from_document(document, str(path), source)

    @classmethod
    def from_document(cls, document: Any, name: str = "schema", source: bytes = b"") -> "Schema":
        """Compile a user's schema. If it is invalid, raise a JobError that gives `name` and the line in `source`."""
        import jsonschema_rs  # This is slow to import.

        if not isinstance(document, dict):
            raise JobError(f"{name}, line 1: a schema must be a JSON object.")
        for subschema in iter_subschemas(document):
            target = subschema.get("$ref", subschema.get("$dynamicRef"))
            if isinstance(target, str) and not target.startswith("#"):
                line = _find_line(source, [target])
                raise JobError(f'{name}, line {line}: the remote $ref "{target}" is not fetched. Copy it under $defs.')
        try:
            return cls(document)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            line = _find_line(source, getattr(error, "instance_path", []))
            raise JobError(f"{name}, line {line}: invalid schema: {getattr(error, 'message', error)}") from None

    def parse_answer(self, text: str) -> ParsedAnswer:
        """Extract the JSON from an answer and validate it. Code fences and prose around the JSON are dropped.

        An answer that holds no usable JSON is returned whole, with a problem.
        """
        # This is the fast path, because nearly every answer is a valid object with nothing around it.
        if text[:1] == "{" and text[-1] == "}":
            try:
                value = _decode_json(text)
                if self._validator.is_valid(value):
                    return ParsedAnswer(text, value)
            except (ValueError, msgspec.DecodeError, RecursionError):
                pass

        search = JsonSearch(text)
        best = None
        best_is_valid = False
        for candidate in search:
            is_valid = self._validator.is_valid(candidate.value)
            # Prefer a valid candidate, then the longest, then the last, because prose may quote an example first.
            if best is None or (is_valid, len(candidate.text)) >= (best_is_valid, len(best.text)):
                best = candidate
                best_is_valid = is_valid
        if best is None or (search.syntax_error and not best_is_valid):
            reason = f"The JSON is broken: {search.syntax_error}." if search.syntax_error else "The answer is not JSON."
            not_json = Problem(SCHEMA_RULE, reason, advice="Reply with JSON that fits the schema, and nothing else.")
            return ParsedAnswer(text, None, not_json.describe_for_repair(), (not_json,))
        problem = None if best_is_valid else self._format_errors(best.value)
        return ParsedAnswer(best.text, best.value, problem)

    def parse_fields(self, text: str) -> Json | None:
        """Return the JSON object in an answer, or None if it is invalid, as an answer to an earlier schema may be."""
        answer = self.parse_answer(text)
        if not isinstance(answer.value, dict):
            return None
        # The validators of a Pydantic model may leave a value that the schema would not accept as an answer.
        has_model_fields = self._is_from_model and self.document.get("properties", {}).keys() <= answer.value.keys()
        return answer.value if has_model_fields or not answer.problem else None

    def count_errors(self, value: Any) -> int:
        return sum(1 for _ in self._validator.iter_errors(value))

    def _format_errors(self, value: Any) -> str:
        """Describe how a value violates the schema, for a repair message."""
        descriptions = []
        for error in islice(self._validator.iter_errors(value), MAX_REPORTED_ERRORS):
            location = ".".join(map(str, error.instance_path)) or "top level"
            descriptions.append(f"{location}: {_shorten_middle(error.message)}")
        return f"The JSON does not fit the schema. {'; '.join(descriptions)}."


def iter_subschemas(node: Any) -> Iterator[Json]:
    """Yield a schema and every schema that is nested in it."""
    if isinstance(node, list):
        for item in node:
            yield from iter_subschemas(item)
    elif isinstance(node, dict):
        yield node
        for keyword, value in node.items():
            if keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                yield from iter_subschemas(list(value.values()))
            elif keyword not in DATA_KEYWORDS:
                yield from iter_subschemas(value)


def follow_pointer(pointer: str, root: Json) -> Any:
    """Return the value that a JSON Pointer refers to, or None if there is none."""
    target: Any = root
    for segment in pointer.split("/")[1:]:
        key = segment.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _shorten_middle(message: str) -> str:
    """Cut the middle out of a long error message, which quotes the value first and gives the reason last."""
    return message if len(message) <= 240 else f"{shorten(message, 100)} {message[-120:]}"


def _find_line(source: bytes, keys: list[Any]) -> int:
    """Estimate the line of a JSON file that a path leads to, by searching for each of its keys in turn."""
    offset = 0
    for key in keys:
        if isinstance(key, str):
            offset = max(offset, source.find(to_json_text(key).encode(), offset))
    return source.count(b"\n", 0, offset) + 1
