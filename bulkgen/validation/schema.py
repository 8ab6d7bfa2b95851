"""A job's JSON Schema: finding the JSON in an answer, and validating it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from bulkgen.errors import JobError
from bulkgen.records import Json
from bulkgen.text import json_text, make_json_safe, shorten
from bulkgen.validation.json_search import JsonSearch

MAX_PROBLEMS = 5
strict_json = msgspec.json.Decoder().decode


class Found(NamedTuple):
    """The JSON in an answer, or the whole answer if it has none."""

    text: str
    value: Any
    # What to tell the model, or None if the value fits.
    problem: str | None


class Schema:
    def __init__(self, document: Json, *, may_close: bool = False) -> None:
        """With `may_close`, its strict form is sent where it has one."""
        import jsonschema_rs  # slow to load

        self.document = document
        self.may_close = may_close
        self._validator = jsonschema_rs.validator_for(document, offline=True, validate_formats=True)

    @classmethod
    def read(cls, path: Path) -> "Schema":
        try:
            source = path.read_bytes()
            document = make_json_safe(json.loads(source))
        except OSError as error:
            raise JobError(f"The schema {path} cannot be read: {error.strerror}.") from None
        except json.JSONDecodeError as error:
            raise JobError(f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}.") from None
        except (UnicodeError, RecursionError):
            raise JobError(f"{path} is not JSON text. Save it as UTF-8.") from None
        return cls.checked(document, path, source)

    @classmethod
    def checked(cls, document: Any, path: object, source: bytes) -> "Schema":
        """`path` and `source` are for messages."""
        import jsonschema_rs  # slow to load

        if not isinstance(document, dict):
            raise JobError(f"{path}, line 1: a schema must be a JSON object.")
        for part in subschemas(document):
            if isinstance(target := part.get("$ref", part.get("$dynamicRef")), str) and not target.startswith("#"):
                line = _line_of(source, [target])
                raise JobError(f'{path}, line {line}: the remote $ref "{target}" is not fetched. Copy it under $defs.')
        try:
            return cls(document)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            line = _line_of(source, getattr(error, "instance_path", []))
            raise JobError(f"{path}, line {line}: invalid schema: {getattr(error, 'message', error)}") from None

    def count_problems(self, value: Any) -> int:
        return sum(1 for _ in self._validator.iter_errors(value))

    def fields_in(self, text: str) -> Json | None:
        """None for a text that does not fit, as one that answers an earlier schema may not."""
        found = self.find(text)
        return found.value if not found.problem and isinstance(found.value, dict) else None

    def find(self, text: str) -> Found:
        """Fences and chatter around the JSON are dropped."""
        with suppress(ValueError, msgspec.DecodeError, RecursionError):  # nearly every answer is the JSON alone
            if text[:1] == "{" and text[-1] == "}" and self._validator.is_valid(value := strict_json(text)):
                return Found(text, value, None)
        best, best_fits, search = None, False, JsonSearch(text)
        for each in search:
            fits = self._validator.is_valid(each.value)
            # One that fits, then the longest, and of equals the last, since chatter may quote an example first.
            if best is None or (fits, len(each.text)) >= (best_fits, len(best.text)):
                best, best_fits = each, fits
        if best is None or (search.fault and not best_fits):
            problem = f"The JSON is broken: {search.fault}." if search.fault else "The answer is not JSON."
            return Found(text, None, f"{problem} Reply with JSON that fits the schema, and nothing else.")
        return Found(best.text, best.value, None if best_fits else self._problem_with(best.value))

    def _problem_with(self, value: Any) -> str:
        errors = islice(self._validator.iter_errors(value), MAX_PROBLEMS)
        found = (
            f"{'.'.join(map(str, each.instance_path)) or 'top level'}: {_abridged(each.message)}" for each in errors
        )
        return f"The JSON does not fit the schema. {'; '.join(found)}."


def _abridged(message: str) -> str:
    """A message quotes the value before it says what is wrong, so a long one loses its middle."""
    return message if len(message) <= 240 else f"{shorten(message, 100)} {message[-120:]}"


def _line_of(source: bytes, keys: list[Any]) -> int:
    place = 0
    for key in keys:
        place = max(place, source.find(json_text(key).encode(), place)) if isinstance(key, str) else place
    return source.count(b"\n", 0, place) + 1


SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
DATA_KEYWORDS = ("enum", "const", "default", "examples")


def subschemas(part: Any) -> Iterator[Json]:
    if isinstance(part, list):
        for each in part:
            yield from subschemas(each)
    elif isinstance(part, dict):
        yield part
        for key, value in part.items():
            if key not in DATA_KEYWORDS:
                yield from subschemas(list(value.values()) if key in SCHEMA_MAPS and isinstance(value, dict) else value)
