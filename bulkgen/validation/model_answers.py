"""Turns an instance of a Pydantic model into the JSON that is stored, and into the answer that a check receives.

A model may read a field under one key and write it under another, or not write it at all. The stored JSON always has
the keys that the model reads. Those are the keys of its schema, so the JSON fills the columns and can be read again.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from bulkgen.records import Json


class ModelAnswer(dict[str, Any]):
    """The answer that a check receives under a Pydantic model. It is a dict of the JSON, with the model's attributes.

    A field wins over a method of dict, so that a field may be called `items` or `values`.
    """

    def __init__(self, instance: Any, data: Json, corrections: Mapping[str, str] | None = None) -> None:
        super().__init__(data)
        self._instance = instance
        self._corrections = corrections or {}

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_"):
            instance = self._instance
            if field := _find_fields(instance).get(name):
                data = dict.get(self, _input_key(instance, name, field))
                return _wrap(getattr(instance, name), data, self._corrections)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self and not hasattr(self._instance, name):
            return self[name]
        return getattr(self._instance, name)

    def __missing__(self, name: str) -> Any:
        field = _find_fields(self._instance).get(name)
        key = _input_key(self._instance, name, field) if field else name
        if key not in self:
            raise KeyError(name)
        return self[key]


def with_corrections(answer: ModelAnswer, data: Json, corrections: Mapping[str, str]) -> ModelAnswer:
    """Return the answer with corrected JSON. `corrections` maps each string that has changed to its new spelling."""
    return ModelAnswer(answer._instance, data, corrections)


def dump_instance(instance: Any) -> Any:
    """Return the JSON value of a model's instance, with every field under the key that the model reads."""
    return _rename_keys(instance, instance.model_dump(mode="json", by_alias=True, warnings=False))


def _rename_keys(value: Any, dumped: Any) -> Any:
    """Give the dump of a value the keys that its models read, and add the fields that they left out."""
    if getattr(value, "__pydantic_root_model__", False):
        return _rename_keys(value.root, dumped)
    if isinstance(dumped, list) and isinstance(value, Collection) and len(value) == len(dumped):
        return list(map(_rename_keys, value, dumped))
    if not isinstance(dumped, dict):
        return dumped
    if isinstance(value, Mapping) and len(value) == len(dumped):
        return dict(zip(dumped, map(_rename_keys, value.values(), dumped.values()), strict=True))

    renamed = {}
    others = dict(dumped)
    for name, field in _find_fields(value).items():
        output_key = field.serialization_alias or name
        item = getattr(value, name)
        if output_key in others and not field.exclude:
            dumped_item = others.pop(output_key)
        elif field.exclude and not _was_given(value, name):
            continue
        else:
            from pydantic_core import to_jsonable_python  # It is installed, because the job has a model.

            dumped_item = to_jsonable_python(item, by_alias=True, fallback=str)
        renamed[_input_key(value, name, field)] = _rename_keys(item, dumped_item)
    return renamed | {key: item for key, item in others.items() if key not in renamed}


def _wrap(value: Any, data: Any, corrections: Mapping[str, str]) -> Any:
    """Return a field's value, in which each nested model can also be read as a dict."""
    wrap = partial(_wrap, corrections=corrections)
    if isinstance(value, str) and value in corrections and corrections[value] == data:
        return data
    if isinstance(data, dict) and _find_fields(value):
        return ModelAnswer(value, data, corrections)
    if isinstance(value, list) and isinstance(data, list) and len(value) == len(data):
        return list(map(wrap, value, data))
    if isinstance(value, dict) and isinstance(data, dict) and len(value) == len(data):
        return dict(zip(value, map(wrap, value.values(), data.values()), strict=True))
    return value


def _find_fields(value: Any) -> Mapping[str, Any]:
    """Return the fields of a Pydantic model or dataclass by name, and nothing for any other value."""
    return getattr(type(value), "__pydantic_fields__", None) or getattr(type(value), "model_fields", {})


def _was_given(instance: Any, name: str) -> bool:
    return name in getattr(instance, "model_fields_set", [name])


def _input_key(instance: Any, name: str, field: Any) -> str:
    """Return the key that the model's JSON Schema has for a field. A choice of aliases gives its first plain key."""
    if getattr(instance, "model_config", {}).get("validate_by_alias") is False:
        return name
    alias = field.validation_alias
    if isinstance(alias, str):
        return alias
    for choice in getattr(alias, "choices", ()):
        path = getattr(choice, "path", [choice])
        if len(path) == 1 and isinstance(path[0], str):
            return path[0]
    return name
