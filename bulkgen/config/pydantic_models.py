"""Supports Pydantic models as answer schemas and as the types of tool arguments.

Pydantic is not a dependency of bulkgen, so this module recognises models by their methods and never imports it.
"""

import inspect
from typing import Any

from bulkgen.errors import JobError, RunError
from bulkgen.records import Json, digest
from bulkgen.text import fix_surrogates, shorten

# Pydantic writes these keywords differently from one version to the next, even though the model has not changed.
UNSTABLE_KEYWORDS = ("title", "default", "pattern", "format", "$defs", "definitions", "examples", "discriminator")
MAX_REPORTED_ERRORS = 5


class PydanticModel:
    """A user's Pydantic model that serves as the schema of a job's answers."""

    def __init__(self, model: Any, source_digest: str) -> None:
        if not is_pydantic_model(model):
            name = getattr(model, "__name__", model)
            raise JobError(f"{name!s:.60} is not a Pydantic model. A class given as the schema must be one.")
        self._model = model
        self.source_digest = source_digest
        # Pydantic has had this option since version 2.11.
        self._can_read_names = "by_name" in inspect.signature(model.model_validate_json).parameters
        try:
            self.json_schema: Json = model.model_json_schema()
        except Exception as error:  # Pydantic raises its own errors for types that JSON lacks.
            raise JobError(f"{model.__name__} has no JSON Schema: {shorten(str(error), 200)}") from error
        # This stands for the model in the request hash, so that upgrading Pydantic does not change any request.
        # It is a stored format.
        self.identity = digest(normalize_schema(self.json_schema))

    def validate(self, text: str, *, by_name: bool = False) -> tuple[Any, str | None]:
        """Return the instance that the model makes of some JSON, or else None and the problem that it found.

        With `by_name`, a field that has an alias may also be given by its name. Raise RunError if a validator crashes.
        """
        options = {"by_name": True} if by_name and self._can_read_names else {}
        try:
            return self._model.model_validate_json(text, **options), None
        except Exception as error:
            if isinstance(error, ValueError) and hasattr(error, "errors"):  # This is Pydantic's ValidationError.
                return None, _format_errors(error.errors())
            raise RunError(
                f"A validator of {self._model.__name__} failed with {type(error).__name__}: {error}\n"
                "Fix it and run again: no answer is lost."
            ) from error


def is_pydantic_model(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def normalize_schema(document: Json) -> Any:
    """Return a model's JSON Schema in a form that is the same under every version of Pydantic.

    References are inlined and unstable keywords are dropped. The result goes into the request hash.
    """

    def normalize(node: Any, open_refs: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [normalize(item, open_refs) for item in node]
        if not isinstance(node, dict):
            return node
        node = dict(node)
        if len(node.get("allOf", ())) == 1:
            node = node.pop("allOf")[0] | node
        ref_name = str(node.pop("$ref", "")).rpartition("/")[2]
        if ref_name:
            is_recursive = ref_name in open_refs
            definition = {"type": "object"} if is_recursive else document["$defs"][ref_name]
            return normalize(definition | node, (*open_refs, ref_name))
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if "enum" in node:
            node.pop("type", None)
        return {
            keyword: normalize_keyword(keyword, value, open_refs)
            for keyword, value in node.items()
            if keyword not in UNSTABLE_KEYWORDS and (keyword, value) != ("additionalProperties", True)
        }

    def normalize_keyword(keyword: str, value: Any, open_refs: tuple[str, ...]) -> Any:
        if keyword == "properties":  # The keys here are field names, so one called "title" must stay.
            return {name: normalize(subschema, open_refs) for name, subschema in value.items()}
        return value if keyword == "enum" else normalize(value, open_refs)

    return normalize(document, ())


def _format_errors(errors: list[Json]) -> str:
    """Describe Pydantic's validation errors for a repair message."""
    descriptions = []
    for error in errors[:MAX_REPORTED_ERRORS]:
        location = ".".join(map(str, error["loc"])) or "top level"
        descriptions.append(f"{location}: {error['msg']}")
    return fix_surrogates(f"The JSON is not valid. {'; '.join(descriptions)}")
