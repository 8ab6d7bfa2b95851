"""Turns a row into a request, either with the job's templates or from a request that the row itself holds.

Everything that this module puts into a request goes into the request hash, so its results must not change.
"""

import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from bulkgen.cancellation import CancelCheck
from bulkgen.config.settings import CHAT_FIELDS, NUMBER_FIELDS
from bulkgen.errors import RowError, option_name
from bulkgen.io.cells import format_value, normalize_value
from bulkgen.io.columns import ColumnFinder, normalize_name
from bulkgen.io.json_files import load_json_cell
from bulkgen.prompts.files import TemplateFiles
from bulkgen.prompts.request import content_text, merge_system_messages, request_hash
from bulkgen.records import Json, Request, RequestTemplate, digest
from bulkgen.text import fix_surrogates, to_json_text

if TYPE_CHECKING:
    from bulkgen.prompts.templates import Template

# A row that is itself a request has its messages in these columns.
REQUEST_COLUMNS = ("prompt", "system", "messages", "body", "conversations")
UNICODE_ESCAPE = re.compile(r"\\\\u([0-9a-f]{4})")
SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
}


class RenderContext(NamedTuple):
    """What templates need from the input and from the run in order to be compiled and rendered."""

    # This turns a raw cell into the value that a template sees.
    convert: Callable[[Any], Any]
    # This turns an image's URL or file name into a part of a message.
    image_part: Callable[[str], Json]
    check_cancelled: CancelCheck
    # These columns are never read as chat fields, whatever their names.
    reserved_columns: Collection[str]
    template_files: TemplateFiles

    def compile(self, key: str, text: str, *, is_expression: bool = False, escapes_html: bool = False) -> "Template":
        """Compile a template or an expression. `key` names its setting in error messages."""
        from bulkgen.prompts.templates import Template  # Jinja is slow to import.

        return Template(
            key,
            text,
            self.convert,
            self.check_cancelled,
            self.template_files,
            is_expression=is_expression,
            escapes_html=escapes_html,
        )


class Renderer:
    """Renders rows with one `RequestTemplate`, and records which chat fields the requests use."""

    def __init__(self, request_template: RequestTemplate, context: RenderContext) -> None:
        self._request_template = request_template
        self._image_part = context.image_part
        self._default_fields: Json = {"model": request_template.model} | request_template.params
        self._schema_digest = _schema_digest(request_template)
        if request_template.compared_pack:
            self._schema_digest = digest((self._schema_digest, request_template.compared_pack))
        self._request_finder = ColumnFinder(
            name for name in (*REQUEST_COLUMNS, *CHAT_FIELDS) if name not in context.reserved_columns
        )

        prompt = request_template.prompt
        system = request_template.system or ""
        messages = request_template.messages
        self._prompt = None if prompt is None else context.compile("prompt", prompt)
        self._system = context.compile("system", system) if "{{" in system or "{%" in system else None
        self._images = [context.compile("images", image) for image in request_template.images]
        self._messages = [
            (message["role"], context.compile("[[messages]]", message["content"])) for message in messages
        ]
        templates = [self._prompt, self._system, *(template for _, template in self._messages), *self._images]
        self.templates = [template for template in templates if template]
        self._json_printers = [template.json_printer for template in self.templates]

        # Without a prompt or a final user message, each row is itself a request, and any `[[messages]]` are examples.
        ends_with_user_message = bool(messages) and messages[-1]["role"] == "user"
        self.rows_are_requests = not (self._prompt or ends_with_user_message)

        # The remaining attributes describe the rows that have been rendered so far.
        self.fields_used = set(request_template.params) | set(request_template.flag_params)
        # An option replaced the value that some row gave for these chat fields.
        self.overridden_fields: set[str] = set()
        self.requests_logprobs = False
        self.requests_multiple_choices = False

    def render(self, row: Json, sample: int = 1) -> tuple[Request, str]:
        """Return the row's request and its hash. Raise RowError if the row cannot become a request."""
        request = self._build_request(row, sample)
        return request, request_hash(self._request_to_hash(request, row, sample), self._schema_digest, sample)

    def earlier_hashes(self, row: Json, sample: int, field_sets: list[Json]) -> list[str]:
        """Return the hash that versions before 0.3.0 gave the row's request under each set of delivery fields."""
        request = self._request_to_hash(self._build_request(row, sample), row, sample)
        return [request_hash(request, self._schema_digest, sample, fields) for fields in field_sets]

    def _request_to_hash(self, request: Request, row: Json, sample: int) -> Request:
        for printer in self._json_printers:
            if printer.has_unescaped_text:
                return self._with_escaped_json(request, row, sample)
        return request

    def _with_escaped_json(self, request: Request, row: Json, sample: int) -> Request:
        """Return the request as it is with escapes in the text of `tojson`, unless they change what it says.

        Earlier versions sent those escapes. The hash is still made from them, so that no answer is paid for again.
        """
        for printer in self._json_printers:
            printer.escapes = True
        try:
            escaped_request = self._build_request(row, sample)
        except RowError:  # The escapes make it too long.
            return request
        finally:
            for printer in self._json_printers:
                printer.escapes = False
                printer.has_unescaped_text = False
        # A filter such as `truncate` keeps less of an escaped text.
        return escaped_request if _unescape(escaped_request) == _unescape(request) else request

    def _build_request(self, row: Json, sample: int) -> Request:
        system = self._system.render(row) if self._system else self._request_template.system
        fields = self._default_fields.copy()
        if self._messages:
            messages = self._render_messages(row, fields)
        elif self._prompt:
            messages = [_user_message(self._prompt.render(row))]
        else:
            messages = self._read_request(row, fields)
        if system or len(messages) > 1:
            messages = merge_system_messages(messages, before=system)
        if self._images:
            self._attach_images(messages, row)

        fields |= self._request_template.flag_params
        if self._request_template.tools:
            fields["tools"] = [*fields.get("tools", ()), *self._request_template.tools]
        model = fields.pop("model")
        if not model:
            raise RowError(f"no model is named. Set model in the job, or pass {option_name('model', 'NAME')}")
        max_tokens = fields.pop("max_tokens", None)
        if fields:
            if fields.get("logprobs"):
                self.requests_logprobs = True
            if fields.get("n", 1) != 1:
                self.requests_multiple_choices = True
        if sample > 1 and isinstance(fields.get("seed"), int):
            fields["seed"] += sample - 1  # With the same seed, every sample would get the same answer.
        return Request(model, messages, fields, max_tokens)

    def columns_used(self, columns: list[str]) -> list[str]:
        """Return those of `resolve` that the requests so far were made from."""
        finders = [template.finder for template in self.templates]
        if self.rows_are_requests:
            finders.append(self._request_finder)
        names = {normalize_name(name) for finder in finders for name in finder.found_names}
        return [column for column in columns if normalize_name(column) in names]

    def _render_messages(self, row: Json, fields: Json) -> list[Json]:
        """Render `[[messages]]` without the blank ones, followed by the prompt or by the row's own messages."""
        rendered = ({"role": role, "content": template.render(row)} for role, template in self._messages)
        messages = [message for message in rendered if message["content"].strip()]
        if self._prompt:
            messages.append(_user_message(self._prompt.render(row)))
        elif self.rows_are_requests:
            names = self._request_finder.resolve(row).keys()
            if names & {"prompt", "messages", "body", "conversations"}:
                messages += self._read_request(row, fields)
        if not any(message["role"] == "user" for message in messages):
            raise RowError("its messages are blank")
        return messages

    def _read_request(self, row: Json, fields: Json) -> list[Json]:
        """Return the messages of a row that is itself a request, and add its chat fields to `fields`."""
        cells = {name: row[column] for name, column in self._request_finder.resolve(row).items()}
        if len(cells) == 1 and "prompt" in cells:  # This is the fast path for the most common input.
            return [_user_message(format_value(cells["prompt"]))]

        values = {name: value for name, cell in cells.items() if (value := normalize_value(cell)) not in (None, "")}
        body = _decode_if_json(values.pop("body", None))
        sharegpt_turns = values.pop("conversations", None)
        if isinstance(body, dict):  # The row is a line of an OpenAI batch file.
            values = {name: value for name, value in body.items() if value is not None}
            values.pop("stream", None)
            values.pop("stream_options", None)
        system = values.pop("system", None)
        prompt = values.pop("prompt", None)
        raw_messages = values.pop("messages", None)

        if raw_messages is None and prompt is None:
            if sharegpt_turns is not None:
                raw_messages = _convert_sharegpt(_decode_if_json(sharegpt_turns))
            elif isinstance(body, dict) and "input" in body:
                raise RowError(
                    f"it is a request for {row.get('url') or '/v1/responses'}, and bulkgen sends only chat "
                    'completions. Give its body "messages" in place of "input"'
                )
        if raw_messages is not None:
            messages = _parse_messages(_decode_if_json(raw_messages))
        elif self._request_finder.found_names & {"prompt", "messages"}:
            messages = [_user_message(format_value(prompt))]
        else:
            raise RowError('it has no "prompt" or "messages". To build prompts from columns, set prompt in the job')

        self._add_chat_fields(values, fields)
        if system is None:
            return messages
        return [{"role": "system", "content": format_value(system)}, *messages]

    def _add_chat_fields(self, values: Json, fields: Json) -> None:
        flag_params = self._request_template.flag_params
        for name, value in values.items():
            field = "max_tokens" if name == "max_completion_tokens" else name
            fields[field] = _parse_chat_field(field, value)
            self.fields_used.add(field)
            if field in flag_params and flag_params[field] != fields[field]:
                self.overridden_fields.add(field)

    def _attach_images(self, messages: list[Json], row: Json) -> None:
        """Add the row's images to its last user message."""
        rendered = (template.render(row).strip() for template in self._images)
        references = [reference for reference in rendered if reference]
        if not references:
            return
        last_user_message = next((message for message in reversed(messages) if message["role"] == "user"), None)
        if last_user_message is None:
            raise RowError("it has no user message to put images in")
        content = last_user_message.get("content")
        parts = content if isinstance(content, list) else [{"type": "text", "text": content_text(content)}]
        last_user_message["content"] = [*parts, *map(self._image_part, references)]


def _schema_digest(request_template: RequestTemplate) -> str | None:
    """Return the value that stands for the job's schema in the request hash."""
    if request_template.schema_identity:
        return request_template.schema_identity
    return None if request_template.schema is None else digest(request_template.schema)


def _unescape(request: Request) -> str:
    """Return a request's messages as JSON, with characters in place of the Unicode escapes that their texts have."""
    text = to_json_text(request.messages)
    return fix_surrogates(UNICODE_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text))


def _user_message(prompt: str) -> Json:
    if not prompt or prompt.isspace():
        raise RowError("its prompt is blank")
    return {"role": "user", "content": prompt}


def _decode_if_json(value: Any) -> Any:
    """Decode a list or an object that a format such as CSV holds as JSON text. Return any other value as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return normalize_value(load_json_cell(value))
        except ValueError:
            return value
    return value


def _convert_sharegpt(turns: Any) -> list[Json]:
    """Convert a ShareGPT conversation to messages. A final assistant turn is dropped, for the model to write again."""
    if not (
        isinstance(turns, list)
        and all(isinstance(turn, dict) and (turn.get("from") or turn.get("role")) for turn in turns)
    ):
        raise RowError('"conversations" must be a list of objects that each have "from" and "value"')
    messages = []
    for turn in turns:
        speaker = str(turn.get("from") or turn["role"]).lower()
        role = SHAREGPT_ROLES.get(speaker, speaker)
        if role not in ("system", "user", "assistant"):
            raise RowError(f'"conversations" has a turn from {speaker!r:.40}, which is not system, human or gpt')
        messages.append({"role": role, "content": turn.get("value") or turn.get("content") or ""})
    if messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages


def _parse_messages(value: Any) -> list[Json]:
    """Validate a row's messages, and return a copy of them without null keys."""
    if not (
        isinstance(value, list)
        and all(isinstance(message, dict) and isinstance(message.get("role"), str) for message in value)
    ):
        raise RowError('"messages" must be a list of objects that each have a "role"')
    messages: list[Json] = _drop_nulls(value)
    contents = [message.get("content") for message in messages if message["role"] != "system"]
    if not any(content.strip() if isinstance(content, str) else content for content in contents):
        raise RowError("its messages are blank")
    return messages


def _drop_nulls(value: Any) -> Any:
    """Drop null keys at any depth. Parquet adds every key that any row has, which must not change the request."""
    if isinstance(value, dict):
        return {key: _drop_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_drop_nulls(item) for item in value]
    return value


def _parse_chat_field(name: str, value: Any) -> Any:
    """Convert a row's value to the type that the chat field needs."""
    if name in NUMBER_FIELDS:
        return _parse_number_field(name, value)
    if name in ("model", "user"):
        return format_value(value)
    if name in ("logprobs", "parallel_tool_calls") and isinstance(value, str):
        return value.lower() == "true"
    decoded = _decode_if_json(value)
    if name == "tools" and not isinstance(decoded, list):
        raise RowError('"tools" must be a list')
    return _drop_nulls(decoded)


def _parse_number_field(name: str, value: Any) -> Any:
    try:
        number = value if type(value) is int else normalize_value(float(format_value(value).replace(",", ".")))
    except ValueError:
        number = None
    if name == "max_tokens" and not (isinstance(number, int) and 0 < number < 2**31):
        raise RowError(f'"{name}" must be a count, not {value!r:.40}')
    if number is None:
        raise RowError(f'"{name}" must be a number, not {value!r:.40}')
    return number
