"""Python functions as tools: described from their signatures, and called with checked arguments."""

import inspect
import typing
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from bulkgen.config.pydantic_models import essence, is_model
from bulkgen.config.threads import Raised, Threads
from bulkgen.config.user_code import Loader, file_of, name_of
from bulkgen.errors import JobError, suggest
from bulkgen.records import Json
from bulkgen.text import fix_surrogates, json_text

MAX_RESULT_CHARACTERS = 1_000_000


class Tool:
    def __init__(self, reference: Any, loader: Loader) -> None:
        self.function = loader.function(reference)
        file, self.name = file_of(reference), name_of(reference)
        if not self.name.isidentifier():
            raise JobError("A tool needs a name for the model to call it by. Define it with def.")
        try:
            self._arguments = _arguments_type(self.name, self.function)
            _, parts = msgspec.json.schema_components(
                [self._arguments], ref_template="#/$defs/{name}", schema_hook=_described
            )
        except (TypeError, NameError, ValueError) as error:
            code = getattr(inspect.unwrap(self.function), "__code__", None)
            where = f"{file}, line {code.co_firstlineno}" if code else file
            raise JobError(f"{where}: {self.name} cannot be described to a model: {error}") from None
        parameters = parts.pop(self._arguments.__name__)
        del parameters["title"]
        description = inspect.getdoc(self.function) or ""
        function = {"name": self.name, "description": description, "parameters": parameters}
        if parts:
            parameters["$defs"] = parts
        self.definition: Json = {"type": "function", "function": msgspec.to_builtins(function)}

    def bound(self, arguments: object) -> Callable[[], Any]:
        """Raises ValueError or a msgspec error where the arguments do not fit."""
        text = arguments if isinstance(arguments, str) else json_text(arguments or {})
        parsed = msgspec.json.decode(text.strip() or "{}", type=self._arguments, strict=False, dec_hook=_validated)
        return partial(self.function, **msgspec.structs.asdict(parsed))


def _described(kind: Any) -> Json:
    if not is_model(kind):
        raise NotImplementedError
    return dict(essence(kind.model_json_schema()))


def _validated(kind: Any, value: Any) -> Any:
    return kind.model_validate(value)


def _as_json(value: Any) -> Any:
    return value.model_dump(mode="json") if is_model(type(value)) else str(value)


def _arguments_type(name: str, function: Callable[..., Any]) -> Any:
    hints = typing.get_type_hints(getattr(function, "func", function), include_extras=True)
    fields: list[Any] = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.POSITIONAL_ONLY:
            raise TypeError(f"its parameter {each.name} cannot be passed by name")
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            default = () if each.default is each.empty else (each.default,)
            fields.append((each.name, hints.get(each.name, Any), *default))
    return msgspec.defstruct(f"{name}_arguments", fields, kw_only=True, forbid_unknown_fields=True)


class Toolbox:
    def __init__(self, references: tuple[Any, ...], loader: Loader, threads: Threads, timeout_s: float) -> None:
        self._tools = {tool.name: tool for tool in (Tool(reference, loader) for reference in references)}
        if len(self._tools) < len(references):
            raise JobError("Two tools have the same name. Rename one of them.")
        self._threads, self._timeout_s = threads, timeout_s
        self.definitions = [tool.definition for tool in self._tools.values()]

    async def call(self, function: Json) -> str:
        """The tool's result. Whatever goes wrong is a result too, for the model to act on."""
        name = str(function.get("name"))
        if name not in self._tools:
            return _error(f'There is no tool "{name}". {suggest(name, self._tools)}')
        try:
            bound = self._tools[name].bound(function.get("arguments"))
        except (ValueError, msgspec.MsgspecError, RecursionError) as problem:
            return _error(f"The arguments are invalid: {problem}")
        try:
            result = await self._threads.call(bound, self._timeout_s)
        except TimeoutError:
            return _error(f"{name} timed out after {self._timeout_s:g} s.")
        if isinstance(result, Raised):
            return _error(f"{type(result.error).__name__}: {result.error}")
        try:
            text = (
                fix_surrogates(result)
                if isinstance(result, str)
                else msgspec.json.encode(result, enc_hook=_as_json).decode()
            )
        except (TypeError, ValueError, RecursionError) as problem:
            return _error(f"The result cannot be written as JSON: {problem}")
        return text if len(text) <= MAX_RESULT_CHARACTERS else _error("The result is too long to send.")


def _error(message: str) -> str:
    return json_text({"error": fix_surrogates(message)})
