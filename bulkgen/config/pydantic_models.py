"""Pydantic models as schemas and as tools' arguments. Pydantic is the user's to install, and is never imported here."""

from typing import Any

from bulkgen.errors import JobError, RunError
from bulkgen.records import Json, digest
from bulkgen.text import fix_surrogates, shorten

# Pydantic's own spelling of these changes between its versions, with no change in the model.
INCIDENTAL = ("title", "default", "pattern", "format", "$defs", "definitions", "examples", "discriminator")
MAX_MODEL_PROBLEMS = 5


def is_model(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


class Model:
    def __init__(self, model: Any, source_digest: str) -> None:
        if not is_model(model):
            raise JobError(
                f"{getattr(model, '__name__', model)!s:.60} is no Pydantic model. A schema's class must be one."
            )
        self._model, self.digest = model, source_digest
        try:
            self.document: Json = model.model_json_schema()
        except Exception as error:  # Pydantic has errors of its own for types that JSON lacks
            raise JobError(f"{model.__name__} has no JSON Schema: {shorten(str(error), 200)}") from error
        # What a request's hash takes of it, so that upgrading Pydantic buys nothing again. A stored format.
        self.identity = digest(essence(self.document))

    def validate(self, text: str) -> tuple[str, str | None]:
        """The answer as the model's validators leave it, and what they have against it."""
        try:
            return self._model.model_validate_json(text).model_dump_json(by_alias=True), None
        except Exception as error:
            if not (isinstance(error, ValueError) and hasattr(error, "errors")):
                problem = f"{type(error).__name__}: {error}"
                raise RunError(
                    f"A validator of {self._model.__name__} failed with {problem}\nMend it and run again: no "
                    f"answer is lost."
                ) from error
            found = (
                f"{'.'.join(map(str, each['loc'])) or 'top level'}: {each['msg']}"
                for each in error.errors()[:MAX_MODEL_PROBLEMS]
            )
            return text, fix_surrogates(f"The JSON is not valid. {'; '.join(found)}")


def essence(document: Json) -> Any:
    """A schema with its references written out, and without what is incidental."""

    def of(part: Any, path: tuple[str, ...]) -> Any:
        if isinstance(part, list):
            return [of(each, path) for each in part]
        if not isinstance(part, dict):
            return part
        part = dict(part)
        if len(part.get("allOf", ())) == 1:
            part = part.pop("allOf")[0] | part
        if name := str(part.pop("$ref", "")).rpartition("/")[2]:
            return of(({"type": "object"} if name in path else document["$defs"][name]) | part, (*path, name))
        if "const" in part:
            part["enum"] = [part.pop("const")]
        left_out = (*INCIDENTAL, *(["type"] if "enum" in part else []))
        kept = {
            key: value
            for key, value in part.items()
            if key not in left_out and (key, value) != ("additionalProperties", True)
        }
        return {key: of_keyword(key, value, path) for key, value in kept.items()}

    def of_keyword(key: str, value: Any, path: tuple[str, ...]) -> Any:
        if key == "properties":  # their names are no keywords
            return {name: of(each, path) for name, each in value.items()}
        return value if key == "enum" else of(value, path)

    return of(document, ())
