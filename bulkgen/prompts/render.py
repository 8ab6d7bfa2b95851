"""Turns a row into a request, by a template or from the row's own chat fields."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from bulkgen.config.settings import CHAT_FIELDS, NUMBER_FIELDS
from bulkgen.errors import RowError
from bulkgen.io.cells import plain, printed
from bulkgen.io.columns import ColumnFinder, normalize_name
from bulkgen.prompts.files import Library
from bulkgen.prompts.request import request_hash, text_of, with_system
from bulkgen.records import Json, Request, RequestTemplate, digest
from bulkgen.text import load_json

if TYPE_CHECKING:
    from bulkgen.prompts.templates import Template


REQUEST_COLUMNS = ("prompt", "system", "messages", "body", "conversations")
SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
}


class Source(NamedTuple):
    """What rendering needs to know of the input and the run."""

    # From a raw value to what a template sees.
    convert: Callable[[Any], Any]
    # From a rendered image reference to a part of a message.
    image_part: Callable[[str], Json]
    check_cancelled: Callable[[], None]
    # Columns that are never a row's chat fields, whatever they are called.
    reserved: Collection[str]
    library: Library

    def compile(self, key: str, text: str, *, is_expression: bool = False) -> "Template":
        from bulkgen.prompts.templates import Template  # Jinja is slow to load

        return Template(key, text, self.convert, self.check_cancelled, self.library, is_expression=is_expression)


class Renderer:
    """Renders rows by one recipe."""

    def __init__(self, request_template: RequestTemplate, source: Source) -> None:
        self._request_template, self._image_part = request_template, source.image_part
        self._prompt = None if request_template.prompt is None else source.compile("prompt", request_template.prompt)
        system = request_template.system or ""
        self._system = source.compile("system", system) if "{{" in system or "{%" in system else None
        self._images = [source.compile("images", text) for text in request_template.images]
        self._own = ColumnFinder(name for name in (*REQUEST_COLUMNS, *CHAT_FIELDS) if name not in source.reserved)
        self._fields: Json = {"model": request_template.model} | request_template.params
        self._schema_digest = request_template.schema_identity or (
            None if request_template.schema is None else digest(request_template.schema)
        )
        self._messages = [
            (each["role"], source.compile("[[messages]]", each["content"])) for each in request_template.messages
        ]
        spoken = (self._prompt, self._system, *(template for _, template in self._messages))
        self.templates = [template for template in (*spoken, *self._images) if template]
        # Without a prompt, messages that do not end with the user's are examples for each row's own request.
        self.reads_requests = not (
            self._prompt or (request_template.messages and request_template.messages[-1]["role"] == "user")
        )
        self.overruled: set[str] = set()
        self.asks_logprobs = self.asks_choices = False
        self.fields_used = set(request_template.params) | set(request_template.forced)

    def render(self, row: Json, sample: int = 1) -> tuple[Request, str]:
        """The request and its hash. Raises RowError."""
        system = self._system.render(row) if self._system else self._request_template.system
        fields = self._fields.copy()
        if self._messages:
            messages = self._conversation(row, fields)
        else:
            messages = [_user_message(self._prompt.render(row))] if self._prompt else self._read_request(row, fields)
        if system or len(messages) > 1:
            messages = with_system(messages, before=system)
        if self._images:
            self._attach_images(messages, row)
        fields |= self._request_template.forced
        if self._request_template.tools:
            fields["tools"] = [*fields.get("tools", ()), *self._request_template.tools]
        if not (model := fields.pop("model")):
            raise RowError("no model is named. Set model in the job, or pass --model")
        max_tokens = fields.pop("max_tokens", None)
        if fields:
            self.asks_logprobs |= bool(fields.get("logprobs"))
            self.asks_choices |= fields.get("n", 1) != 1
        if sample > 1 and isinstance(fields.get("seed"), int):
            fields["seed"] += sample - 1
        request = Request(model, messages, fields, max_tokens)
        return request, request_hash(request, self._schema_digest, sample)

    def _conversation(self, row: Json, fields: Json) -> list[Json]:
        said = ({"role": role, "content": template.render(row)} for role, template in self._messages)
        messages = [message for message in said if message["content"].strip()]
        if self._prompt:
            messages.append(_user_message(self._prompt.render(row)))
        elif self.reads_requests and self._own.columns(row).keys() & {"prompt", "messages", "body", "conversations"}:
            messages += self._read_request(row, fields)
        if not any(message["role"] == "user" for message in messages):
            raise RowError("its messages are blank")
        return messages

    def columns_used(self, columns: list[str]) -> list[str]:
        finders = [template.finder for template in self.templates] + ([self._own] if self.reads_requests else [])
        names = {normalize_name(name) for finder in finders for name in finder.found}
        return [column for column in columns if normalize_name(column) in names]

    def _read_request(self, row: Json, fields: Json) -> list[Json]:
        """The row's own messages. Its chat fields go into `fields`."""
        own = {name: row[column] for name, column in self._own.columns(row).items()}
        if len(own) == 1 and "prompt" in own:
            return [_user_message(printed(own["prompt"]))]
        own = {name: value for name, raw in own.items() if (value := plain(raw)) not in (None, "")}
        body, turns = _parsed(own.pop("body", None)), own.pop("conversations", None)
        if isinstance(body, dict):
            own = {name: value for name, value in body.items() if value is not None}
            own.pop("stream", None)
            own.pop("stream_options", None)
        system, prompt, conversation = own.pop("system", None), own.pop("prompt", None), own.pop("messages", None)
        if conversation is None and prompt is None and turns is not None:
            conversation = _from_sharegpt(_parsed(turns))
        if conversation is None and prompt is None and isinstance(body, dict) and "input" in body:
            raise RowError(
                f"it is a request for {row.get('url') or '/v1/responses'}, and bulkgen sends only chat completions. "
                'Give its body "messages" in place of "input"'
            )
        if conversation is None and not self._own.found & {"prompt", "messages"}:
            raise RowError('it has no "prompt" or "messages". To build prompts from columns, set prompt in the job')
        messages = (
            [_user_message(printed(prompt))] if conversation is None else _checked_messages(_parsed(conversation))
        )
        for name, value in own.items():
            field = "max_tokens" if name == "max_completion_tokens" else name
            fields[field] = _chat_field(field, value)
            self.fields_used.add(field)
            if self._request_template.forced.get(field, fields[field]) != fields[field]:
                self.overruled.add(field)
        return messages if system is None else [{"role": "system", "content": printed(system)}, *messages]

    def _attach_images(self, messages: list[Json], row: Json) -> None:
        references = [reference for template in self._images if (reference := template.render(row).strip())]
        last = next((message for message in reversed(messages) if message["role"] == "user"), None)
        if references and last is None:
            raise RowError("it has no user message to put images in")
        if references and last:
            content = last.get("content")
            parts = content if isinstance(content, list) else [{"type": "text", "text": text_of(content)}]
            last["content"] = [*parts, *map(self._image_part, references)]


def _user_message(prompt: str) -> Json:
    if not prompt or prompt.isspace():
        raise RowError("its prompt is blank")
    return {"role": "user", "content": prompt}


def _parsed(value: Any) -> Any:
    """A table holds structured values as JSON text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return plain(load_json(value))
        except ValueError:
            return value
    return value


def _from_sharegpt(turns: Any) -> list[Json]:
    """A last turn of the assistant's is what is to be written anew."""
    if not (
        isinstance(turns, list)
        and all(isinstance(turn, dict) and (turn.get("from") or turn.get("role")) for turn in turns)
    ):
        raise RowError('"conversations" must be a list of objects that each have "from" and "value"')
    messages = []
    for turn in turns:
        speaker = str(turn.get("from") or turn["role"]).lower()
        if (role := SPEAKERS.get(speaker, speaker)) not in ("system", "user", "assistant"):
            raise RowError(f'"conversations" has a turn from {speaker!r:.40}, which is not system, human or gpt')
        messages.append({"role": role, "content": turn.get("value") or turn.get("content") or ""})
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages


def _checked_messages(conversation: Any) -> list[Json]:
    if not isinstance(conversation, list) or not all(
        isinstance(m, dict) and isinstance(m.get("role"), str) for m in conversation
    ):
        raise RowError('"messages" must be a list of objects that each have a "role"')
    messages: list[Json] = _without_nulls(conversation)
    spoken = [message.get("content") for message in messages if message["role"] != "system"]
    if not any(content.strip() if isinstance(content, str) else content for content in spoken):
        raise RowError("its messages are blank")
    return messages


def _without_nulls(value: Any) -> Any:
    """Parquet fills in every key that any row has, which must not make a different request."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _chat_field(name: str, value: Any) -> Any:
    if name in NUMBER_FIELDS:
        try:
            number = value if type(value) is int else plain(float(printed(value).replace(",", ".")))
        except ValueError:
            number = None
        if number is None or (name == "max_tokens" and not (isinstance(number, int) and 0 < number < 2**31)):
            raise RowError(f'"{name}" must be a {"count" if name == "max_tokens" else "number"}, not {value!r:.40}')
        return number
    if name in ("logprobs", "parallel_tool_calls") and isinstance(value, str):
        return value.lower() == "true"
    if name == "tools" and not isinstance(_parsed(value), list):
        raise RowError('"tools" must be a list')
    return printed(value) if name in ("model", "user") else _without_nulls(_parsed(value))
