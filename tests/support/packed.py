"""Lets a mock provider's script, which is written for one row, answer packs too."""

import dataclasses
import json

from provider import MockAnswer

PACK_START = '{"items": ['


def list_items(request):
    return read_items(request.messages)


def read_items(messages):
    """Return the items of a pack, or an empty list for any other request."""
    content = messages[-1]["content"]
    text = content if isinstance(content, str) else content[0].get("text", "")
    return json.loads(text)["items"] if text.startswith(PACK_START) else []


def list_row_prompts(request):
    return [item["prompt"] for item in list_items(request)] or [request.prompt]


def split_request(request):
    """Return a pack as the requests that its rows would have sent alone. Any other request stays as it is."""
    return [
        dataclasses.replace(
            request,
            prompt=item["prompt"],
            body=request.body | {"messages": [{"role": "user", "content": item["prompt"]}]},
        )
        for item in list_items(request)
    ] or [request]


def with_packs(script=lambda request: None):
    """Return a script that answers each item of a pack as `script` would answer that row alone.

    A row's error is that of its whole pack. The reply ends at a row that is cut off, and leaves out a blank answer.
    """

    def reply(request):
        items = list_items(request)
        if not items:
            return script(request)
        entries = []
        for item, alone in zip(items, split_request(request), strict=True):
            answer = script(alone) or MockAnswer()
            if not isinstance(answer, MockAnswer):
                return answer
            if answer.finish_reason != "stop":
                return dataclasses.replace(answer, text=f"{PACK_START}{', '.join(entries)}")
            if text := answer.text_for(alone):
                entries.append(json.dumps({"id": item["id"], "answer": text}))
        return dataclasses.replace(answer, text=f"{PACK_START}{', '.join(entries)}]}}")

    return reply
