"""Makes up a text for an answer that a step has not given yet, so that the later steps can be estimated.

A placeholder has the length and the structure of an earlier answer, or else fills `max_tokens`. It differs from the
text that it replaces and from those of other requests, as a new answer is likely to.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import blake2b
from itertools import count
from typing import Any

from bulkgen.output.schema_columns import MAX_DEPTH, find_json_type, list_properties, resolve_subschema
from bulkgen.providers.prices import ASSUMED_COMPLETION_TOKENS, BYTES_PER_TOKEN
from bulkgen.records import JUDGE, Json
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import recent_answers
from bulkgen.text import format_count, load_json, to_json_text
from bulkgen.validation.schema import Schema

SAMPLE_ANSWERS = 100
# A list is given this many items, unless its schema or an earlier answer says otherwise.
ASSUMED_LIST_ITEMS = 3
PADDING = "_"
# A template may split a text at these characters, so a placeholder keeps them.
SEPARATORS = "\n,;|"
TEXT_PART = re.compile(f"[^{SEPARATORS}]+")
MARK = rf":[0-9a-f]{{12}}>{PADDING}*"
PLACEHOLDER = re.compile(rf"<(\w+){MARK}(?:[{SEPARATORS}]+<\1{MARK})*", re.IGNORECASE)


class Placeholders:
    """Makes the placeholders of one step. The step's earlier answers are read when the first one is needed."""

    def __init__(self, step: str, schema: Schema | None, journal: Journal) -> None:
        self._step = step
        self._schema = schema
        self._root = schema.document if schema else {}
        self._journal = journal
        # These are the values that stand in for earlier answers, by max_tokens.
        self._outlines: dict[int, Any] = {}

    @property
    def basis(self) -> str:
        """Return a sentence that says what the placeholders so far were based on."""
        origin = f"a guess of {ASSUMED_COMPLETION_TOKENS} tokens each"
        if self._samples:
            origin = format_count(len(self._samples), "earlier answer")
        elif any(self._outlines):
            origin = "its max_tokens"
        return f"The texts still to come from {self._step} are estimated from {origin}."

    @property
    def list_basis(self) -> str:
        """Return what the lists in the placeholders are like, in words that complete "This assumes ..."."""
        if self._samples:
            return "lists like the earlier ones"
        if self._schema:
            return f"{ASSUMED_LIST_ITEMS} items in each list, or as near to that as the schema allows"
        return "one item in each text"

    def make(self, request_hash: str, max_tokens: int, old_text: str | None) -> str:
        """Return a placeholder for the answer to this request, which will replace `old_text`."""
        seeds = _generate_seeds(request_hash)
        example = self._samples[next(seeds) % len(self._samples)] if self._samples else self._outline(max_tokens)
        if self._schema is None and isinstance(example, str):
            return self._mask(example, seeds)
        old_value = self._schema.parse_answer(old_text).value if self._schema and old_text else None
        return to_json_text(self._vary(example, self._root, old_value, seeds))

    @cached_property
    def _samples(self) -> list[Any]:
        """Return the texts of some recent answers, or with a schema, the values of those that fit it."""
        texts = []
        for attempts, _ in recent_answers(self._journal, SAMPLE_ANSWERS):
            replies = [attempt.text for attempt in attempts if attempt.text and attempt.purpose != JUDGE]
            texts += replies[-1:]
        if self._schema is None:
            return list(map(_parse_list, texts))
        return [answer.value for answer in map(self._schema.parse_answer, texts) if not answer.problem]

    def _outline(self, max_tokens: int) -> Any:
        """Return an answer that has the schema's structure, and whose strings share this many tokens."""
        if max_tokens not in self._outlines:
            length = (max_tokens or ASSUMED_COMPLETION_TOKENS) * BYTES_PER_TOKEN
            self._outlines[max_tokens] = self._fill(self._root, length, 0) if self._schema else PADDING * length
        return self._outlines[max_tokens]

    def _fill(self, subschema: Any, length: int, depth: int) -> Any:
        """Return a value for a schema, with about `length` characters in its strings."""
        schema = resolve_subschema(subschema, self._root)
        json_type = find_json_type(schema)
        if choices := _list_choices(schema):
            return choices[0]
        if properties := list_properties(schema, self._root):
            return self._fill_object(properties, length, depth) if depth < MAX_DEPTH else {}
        if json_type == "array":
            size = min(max(ASSUMED_LIST_ITEMS, schema.get("minItems", 0)), schema.get("maxItems", length))
            # A schema may be recursive.
            if not size or depth >= MAX_DEPTH:
                return []
            return [self._fill(schema.get("items"), length // size, depth + 2)] * int(size)
        if json_type == "object":
            return {}
        if json_type in ("integer", "number"):
            return schema.get("minimum", 1)
        return True if json_type == "boolean" else PADDING * int(min(length, schema.get("maxLength", length)))

    def _fill_object(self, properties: Json, length: int, depth: int) -> Json:
        """Share a length among the properties. What the short ones leave goes to the others."""
        values = {name: self._fill(schema, length // len(properties), depth + 1) for name, schema in properties.items()}
        sizes = {name: len(to_json_text(value)) for name, value in values.items()}
        long_names = [name for name in values if sizes[name] >= length // len(properties)]
        rest = max(0, length - sum(size for name, size in sizes.items() if name not in long_names))
        if depth == 0:
            values |= {name: self._fill(properties[name], rest // len(long_names), 1) for name in long_names}
        return values

    def _vary(self, example: Any, subschema: Any, old: Any, seeds: Iterator[int]) -> Any:
        """Return a value like `example` that differs from `old` wherever the schema allows it."""
        schema = resolve_subschema(subschema, self._root)
        if choices := [True, False] if isinstance(example, bool) else _list_choices(schema):
            others = [choice for choice in choices if choice != old] or choices
            return others[next(seeds) % len(others)]
        if isinstance(example, dict):
            properties = list_properties(schema, self._root)
            old_fields = old if isinstance(old, dict) else {}
            return {
                name: self._vary(value, properties.get(name), old_fields.get(name), seeds)
                for name, value in example.items()
            }
        if isinstance(example, list):
            return [self._vary(item, schema.get("items"), None, seeds) for item in example]
        if isinstance(example, str):
            return self._mask(example, seeds)
        return example + 1 if example is not None and example == old else example

    def _mask(self, text: str, seeds: Iterator[int]) -> str:
        """Replace each part of a text with a unique mark, which is padded to the part's size."""

        def mark(part: re.Match[str]) -> str:
            return f"<{self._step}:{next(seeds):012x}>".ljust(len(part[0].encode(errors="replace")), PADDING)

        return TEXT_PART.sub(mark, text)


def shorten_placeholders(value: Any) -> Any:
    """Return a JSON value in which each placeholder is only the name of its step, for a person to read."""
    if isinstance(value, dict):
        return {name: shorten_placeholders(item) for name, item in value.items()}
    if isinstance(value, list):
        return [shorten_placeholders(item) for item in value]
    return PLACEHOLDER.sub(r"<text from \1>", value) if isinstance(value, str) else value


def _parse_list(text: str) -> Any:
    """Return the list that a text spells in JSON, as `[each]` would read it, or else the text."""
    if text.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return load_json(text)
    return text


def _list_choices(schema: Json) -> list[Any]:
    choices = [schema["const"]] if "const" in schema else schema.get("enum", [])
    return [choice for choice in choices if choice is not None]


def _generate_seeds(request_hash: str) -> Iterator[int]:
    """Yield numbers that look random, and are the same for rows that share a request."""
    for number in count():
        yield int.from_bytes(blake2b(f"{request_hash} {number}".encode(), digest_size=6).digest(), "big")
