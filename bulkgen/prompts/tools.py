"""Offers Python functions to a model as tools.

A tool's definition is made from the function's signature and docstring, and its arguments are validated before each
call. Definitions are part of the request hash, so the way they are made must not change.
"""

import inspect
import typing
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from bulkgen.config.pydantic_models import is_pydantic_model, normalize_schema
from bulkgen.config.secrets import TextRedactor
from bulkgen.config.threads import CaughtError, UserCodeExecutor
from bulkgen.config.user_code import CodeLoader, function_name, source_file
from bulkgen.errors import JobError, suggest
from bulkgen.records import Json
from bulkgen.text import fix_surrogates, to_json_text

MAX_RESULT_CHARACTERS = 1_000_000


class Toolbox:
    """The tools of one job."""

    def __init__(
        self, tools: list["Tool"], executor: UserCodeExecutor, timeout_s: float, redactor: TextRedactor
    ) -> None:
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise JobError("Two tools have the same name. Rename one of them.")
        self._executor = executor
        self._timeout_s = timeout_s
        self._redactor = redactor
        self.definitions = [tool.definition for tool in tools]

    async def call(self, function: Json) -> str:
        """Run the `function` of a model's tool call, and return the result as text.

        Any failure is returned as a result too, so that the model can act on it. Results are stored and are sent to
        the provider, so secrets are removed from them.
        """
        name = str(function.get("name"))
        if name not in self._tools:
            return self._error_result(f'There is no tool "{name}". {suggest(name, self._tools)}')
        try:
            bound_function = self._tools[name].bind(function.get("arguments"))
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            return self._error_result(f"The arguments are invalid: {error}")
        try:
            result = await self._executor.call(bound_function, self._timeout_s)
        except TimeoutError:
            return self._error_result(f"{name} timed out after {self._timeout_s:g} s.")
        if isinstance(result, CaughtError):
            return self._error_result(f"{type(result.error).__name__}: {result.error}")
        try:
            text = _encode_result(result)
        except (TypeError, ValueError, RecursionError) as error:
            return self._error_result(f"The result cannot be written as JSON: {error}")
        if len(text) > MAX_RESULT_CHARACTERS:
            return self._error_result("The result is too long to send.")
        return self._redactor.redact_content(text)

    def _error_result(self, message: str) -> str:
        return to_json_text({"error": self._redactor.redact_error(fix_surrogates(message))})


class Tool:
    """A user's function, with the definition that describes it to a model."""

    def __init__(self, reference: Any, loader: CodeLoader) -> None:
        self._function = loader.load(reference)
        self.name = function_name(reference)
        if not self.name.isidentifier():
            raise JobError("A tool needs a name for the model to call it by. Define it with def.")
        try:
            self._arguments_type = _define_arguments_type(self.name, self._function)
            parameters = _parameters_schema(self._arguments_type)
        except (TypeError, NameError, ValueError) as error:
            file = source_file(reference)
            code = getattr(inspect.unwrap(self._function), "__code__", None)
            location = f"{file}, line {code.co_firstlineno}" if code else file
            raise JobError(f"{location}: {self.name} cannot be described to a model: {error}") from None
        description = inspect.getdoc(self._function) or ""
        function = {"name": self.name, "description": description, "parameters": parameters}
        self.definition: Json = {"type": "function", "function": msgspec.to_builtins(function)}

    def bind(self, arguments: object) -> Callable[[], Any]:
        """Return the function with a model's arguments bound. Raise ValueError or a msgspec error for invalid ones."""
        text = arguments if isinstance(arguments, str) else to_json_text(arguments or {})
        parsed = msgspec.json.decode(text.strip() or "{}", type=self._arguments_type, strict=False, dec_hook=_dec_hook)
        return partial(self._function, **msgspec.structs.asdict(parsed))


def _define_arguments_type(name: str, function: Callable[..., Any]) -> Any:
    """Define a Struct that has one field for each named parameter of a function."""
    hints = typing.get_type_hints(getattr(function, "func", function), include_extras=True)
    fields: list[Any] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"its parameter {parameter.name} cannot be passed by name")
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        annotation = hints.get(parameter.name, Any)
        if parameter.default is parameter.empty:
            fields.append((parameter.name, annotation))
        else:
            fields.append((parameter.name, annotation, parameter.default))
    return msgspec.defstruct(f"{name}_arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _parameters_schema(arguments_type: Any) -> Json:
    """Return the JSON Schema of a tool's arguments, with any types that they use under `$defs`."""
    _, components = msgspec.json.schema_components(
        [arguments_type], ref_template="#/$defs/{name}", schema_hook=_schema_hook
    )
    parameters: Json = components.pop(arguments_type.__name__)
    del parameters["title"]
    if components:
        parameters["$defs"] = components
    return parameters


def _encode_result(result: Any) -> str:
    if isinstance(result, str):
        return fix_surrogates(result)
    return msgspec.json.encode(result, enc_hook=_enc_hook).decode()


# msgspec calls these hooks for types that it does not know. They add support for Pydantic models.


def _schema_hook(annotation: Any) -> Json:
    if not is_pydantic_model(annotation):
        raise NotImplementedError
    return dict(normalize_schema(annotation.model_json_schema()))


def _dec_hook(annotation: Any, value: Any) -> Any:
    return annotation.model_validate(value)


def _enc_hook(value: Any) -> Any:
    return value.model_dump(mode="json") if is_pydantic_model(type(value)) else str(value)
