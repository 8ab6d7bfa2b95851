"""Sets the prompts of a comparison side by side, and finds the words in which they differ."""

import json
import re
from itertools import groupby
from typing import Any, NamedTuple

from rapidfuzz.distance import Indel

from bulkgen.config.settings import JobConfig
from bulkgen.output.pages.cards import truncate
from bulkgen.records import RequestTemplate

MAX_PROMPT_LENGTH = 100_000
MODEL = "Model"
PROMPT = "Prompt"
SYSTEM = "System message"
# A word takes the space after it, because spaces by themselves would match all over two unrelated sentences.
TOKEN = re.compile(r"(?:\w+(?:[.'-]\w+)*|\W) ?")


class Version(NamedTuple):
    """The text that some of the candidates have for a part."""

    candidates: list[str]
    # Each piece of the text comes with whether it differs.
    pieces: list[tuple[str, bool]]


class PromptPart(NamedTuple):
    """One part of the candidates' requests, such as the system message. It has one version if they all agree."""

    title: str
    versions: list[Version]

    @property
    def is_shown_open(self) -> bool:
        return len(self.versions) > 1 or self.title in (MODEL, PROMPT, SYSTEM)


def describe_request(template: RequestTemplate, config: JobConfig) -> dict[str, str]:
    """Return the text of each part of a candidate's requests, by title."""
    params = template.params | template.flag_params
    parts = {MODEL: str(params.pop("model", None) or template.model or ""), SYSTEM: template.system or ""}
    for number, message in enumerate(template.messages, 1):
        parts[f"Message {number} ({message['role']})"] = message["content"]
    parts[PROMPT] = template.prompt or ("" if template.messages else "(Each row of the input has its own.)")
    parts |= {f"Included file {name}": text for name, text in template.files.items()}
    return parts | {
        "Images": "\n".join(template.images),
        "Parameters": "\n".join(f"{name} = {_format_json(value)}" for name, value in sorted(params.items())),
        "Schema": _format_json(template.schema) if template.schema else "",
        "Tools": _format_json(template.tools) if template.tools else "",
        "Rows in each request": str(config.costs.pack) if config.costs.pack > 1 else "",
        "Second model": config.validation.escalate.model if config.validation.escalate else "",
    }


def compare_requests(requests: dict[str, dict[str, str]]) -> list[PromptPart]:
    """Return the parts that any candidate has, with those that differ first."""
    parts = []
    for title in dict.fromkeys(title for request in requests.values() for title in request):
        candidates_by_text: dict[str, list[str]] = {}
        for name, request in requests.items():
            candidates_by_text.setdefault(request.get(title, ""), []).append(name)
        if any(candidates_by_text):
            marked = mark_differences([truncate(text, MAX_PROMPT_LENGTH) for text in candidates_by_text])
            parts.append(PromptPart(title, list(map(Version, candidates_by_text.values(), marked))))
    return sorted(parts, key=lambda part: (len(part.versions) == 1, not part.is_shown_open))


def mark_differences(texts: list[str]) -> list[list[tuple[str, bool]]]:
    """Split each text into pieces. Mark what the first has and any other lacks, and what another adds to the first."""
    tokens: list[list[str]] = [TOKEN.findall(text) for text in texts]
    words = [[token.removesuffix(" ") for token in text] for text in tokens]
    marked: list[set[int]] = [set() for _ in texts]
    for index in range(1, len(texts)):
        # Spaces count only where nothing else differs.
        edits = Indel.editops(words[0], words[index]) or Indel.editops(tokens[0], tokens[index])
        marked[0] |= _move_marks_forward(words[0], {edit.src_pos for edit in edits if edit.tag == "delete"})
        marked[index] = _move_marks_forward(words[index], {edit.dest_pos for edit in edits if edit.tag == "insert"})
    return list(map(_join_tokens, tokens, marked))


def _move_marks_forward(words: list[str], marked: set[int]) -> set[int]:
    """Make the mark of an added sentence cover its own full stop instead of the one before it."""
    moved = set(marked)
    for start in sorted(marked):
        if start - 1 in moved or words[start].isalnum():
            continue
        end = start
        while end in moved:
            end += 1
        if end < len(words) and words[end] == words[start]:
            moved ^= {start, end}
    return moved


def _join_tokens(tokens: list[str], marked: set[int]) -> list[tuple[str, bool]]:
    pieces = []
    for is_marked, run in groupby(range(len(tokens)), key=marked.__contains__):
        text = "".join(tokens[position] for position in run)
        if is_marked and text.endswith(" ") and not text.isspace():
            pieces += [(text[:-1], True), (" ", False)]
        else:
            pieces.append((text, is_marked))
    return pieces


def _format_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, default=str)
