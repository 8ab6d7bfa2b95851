"""Unpack the files that each version of the stored formats left behind, and make the jobs of versions 1 and 2.

Each version has the journal and the output of the small job in tests/formats/job. From version 2 on, it also has an
archive for each of its scenarios. An archive holds a job's whole folder, and `recorded.json`, which says what that
version reported about the job and what the mock provider held for it. `store_format.py` writes them.
"""

import base64
import csv
import gzip
import json
import shutil
import sqlite3
import tarfile
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest import mock

from batches import MockBatch, MockBatchProvider
from provider import MockAnswer, MockError, MockProvider, RawResponse, make_chunk, make_tool_call, sse
from workspace import MODEL, PRICES

FORMATS = Path(__file__).parents[1] / "formats"
USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


def answer_with_listing(request):
    """Answer a request of the small job with a product listing."""
    return MockAnswer(json.dumps({"title": request.prompt.split(",")[0]}), usage=USAGE)


def answer_with_failures(request):
    if request.prompt.startswith("Fern"):
        tool_call = MockAnswer(tool_calls=[make_tool_call("c", "stock", '{"sku": "midway"}')], usage=USAGE)
        return tool_call if request.occurrence == 1 else MockError(500)
    if request.prompt.startswith("Yew"):
        return MockError(400, "too_many_messages")
    return MockError(401) if "Full sun" in request.prompt else answer_with_listing(request)


def unpack_small_job(ws, version):
    """Put the small job into the workspace, with the journal and the output that this version stored."""
    shutil.copytree(FORMATS / "job", ws.folder, dirs_exist_ok=True)
    shutil.copy(FORMATS / version / "out.parquet", ws.folder)
    ws.write("out.parquet.journal", gzip.decompress((FORMATS / version / "journal.gz").read_bytes()))


JOURNAL = "out.parquet.journal"
# A stored job file has this in place of each address, so that it can only ever reach a test's own server.
URL_PLACEHOLDER = "MOCK_PROVIDER_URL"
# A journal records the folder that a command was run in. The fixtures name this one instead of the real one.
MADE_UP_FOLDER = "/srv/nursery"
# A stored job on S3 names this bucket.
BUCKET = "nursery"
PIXEL = base64.b64decode("R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs=")
TITLE_SCHEMA = json.dumps({"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]})
NO_SHOUTING = """def check(row, answer):
    if "!" in str(answer):
        return "Do not shout."
"""
STOCK_TOOL = """def stock(name: str) -> int:
    'Count the plants that are in stock.'
    return 3
"""
TITLE_MODEL = """from pydantic import BaseModel, Field


class Listing(BaseModel):
    title: str = Field(max_length=80, description="The heading of the page.")
"""


class KilledError(Exception):
    """This stands in for a kill. The product does not catch it, so it records nothing more."""


def named_rows(*names):
    return [{"id": name, "name": name} for name in names]


def write_csv(ws, name, rows):
    with (ws.folder / name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])


def answer_with_title(request):
    """Answer with a title that tells which prompt it is for, and how often that prompt has been sent."""
    return MockAnswer(json.dumps({"title": f"{request.prompt} {request.occurrence}"}), usage=USAGE)


def make_shop(ws):
    """Take a shop's export through review, `fill` and a changed style guide, and leave a sheet with an editor."""

    def answer(request):
        question = next(message["content"] for message in request.messages if " in " in message["content"][:12])
        return MockAnswer(json.dumps({"title": f"{question.split(',')[0]}, take {request.number}"}), usage=USAGE)

    def product(handle, size, body):
        return {"Handle": handle, "Name": handle.title(), "Size": size, "Body": body, "Care": ""}

    ws.provider.script = answer
    products = [
        product("rose", "1", "Crème petals"),
        product("rose", "2.0", ""),
        product("fern", "1", "Likes shade"),
        product("fern", "2", "Likes shade"),
        product("yew", "5", "Slow"),
    ]
    write_csv(ws, "products.csv", products)
    ws.write("style.md", "Write plainly.")
    ws.write("glossary.csv", "term,say\nRose,rosier\n")
    ws.write("schema.json", TITLE_SCHEMA)
    ws.write("rules.py", NO_SHOUTING)
    ws.job(
        input="products.csv",
        group="Handle",
        each={"lang": ["en", "fr"]},
        data={"glossary": "glossary.csv"},
        system='{% include "style.md" %}',
        messages=[{"role": "user", "content": "Ivy"}, {"role": "assistant", "content": '{"title": "Ivy"}'}],
        prompt="{{ Name }} in {{ lang }}, {{ rows|length }} sizes. {{ Body }}{{ Care }}"
        "{% for entry in glossary if entry.term in Name %} Say {{ entry.say }}.{% endfor %}",
        schema="schema.json",
        check="rules.py:check",
        review="required",
        fill={"Body{% if lang != 'en' %} ({{ lang }}){% endif %}": "{% if row.Body %}<p>{{ title }}</p>{% endif %}"},
        prices=PRICES,
        limits={"concurrency": 1},
    )
    ws.run()
    decisions = dict.fromkeys(["rose/en", "fern/en", "yew/en", "yew/fr"], "approve")
    decisions["rose/fr"] = {"title": "Rosier d'été"}
    decisions["fern/fr"] = {"decision": "reject", "note": "Say fougère."}
    ws.decide(**decisions)
    ws.run()

    # The shop imports the filled file, and later replaces our text for the yew with its own.
    ws.write("products.csv", ws.fill("import.csv"))
    ws.run()
    products = ws.table("products.csv")
    products[-1]["Body"] = "Clipped by hand"
    write_csv(ws, "products.csv", products)
    ws.run()

    # The answers so far are kept under the old style guide, and a new product gets the new one.
    ws.write("style.md", "Write warmly.")
    write_csv(ws, "products.csv", [*products, product("box", "3", "Evergreen") | {"Body (fr)": ""}])
    ws.run(on_change="keep")
    (ws.folder / "import.csv").unlink()
    ws.fill("import.csv")

    (ws.folder / "sheet.csv").unlink()
    edits = {
        "fern/fr": {"decision": "approve"},
        "rose/fr": {"title": "Rosier ancien"},
        "box/en": {"title": "Box for hedges"},
        "box/fr": {"decision": "reject", "note": "Say buis."},
    }
    write_csv(ws, "sheet.csv", [line | edits.get(line["id"], {}) for line in ws.review(with_decided=True)])


def make_endpoints(ws):
    """Spend part of a monthly budget at three endpoints, on shared requests, tool turns, repairs and failures."""
    detailed_usage = USAGE | {"cached_tokens": 40, "cache_write_tokens": 20, "reasoning_tokens": 4}

    def answer(request):
        name = request.prompt
        if request.headers["x-endpoint"] == "revoked":
            return MockError(401)
        if name == "refused":
            return MockError(400, "too_many_messages")
        if name == "truncated":
            return MockAnswer('{"title": "Cut', finish_reason="length", usage=USAGE)
        if name == "looping" or (name == "tool" and request.occurrence == 1):
            return MockAnswer(
                tool_calls=[make_tool_call(f"call-{request.occurrence}", "stock", '{"name": "fern"}')], usage=USAGE
            )
        if name == "invalid" or (name == "tool" and request.occurrence == 2):
            return MockAnswer('{"title": "Buy now!"}', usage=USAGE)
        if name == "broken" and request.occurrence == 1:
            return RawResponse([sse(make_chunk(content='{"ti')), 0.05, None])
        if name == "throttled" and request.occurrence < 4:
            return MockError(429, headers={"retry-after": "1"})
        return replace(answer_with_title(request), usage=detailed_usage)

    ws.provider.script = answer
    ws.write("tools.py", STOCK_TOOL)
    ws.write("rules.py", NO_SHOUTING)
    ws.write("schema.json", TITLE_SCHEMA)
    rows = named_rows("rose", "tool", "broken", "throttled", "refused", "truncated", "invalid", "looping", "fern")
    rows += [{"id": "rose again", "name": "rose"}, {"id": "unlisted", "name": "box"}, {"id": "rose", "name": "twice"}]
    ws.job(
        rows,
        prompt="{{ name }}",
        where="id != 'unlisted'",
        dedupe=True,
        stream=True,
        tools=["tools.py:stock"],
        schema="schema.json",
        check="rules.py:check",
        params={"max_tokens": 100},
        prices=PRICES,
        endpoints=[
            {"name": name, "base_url": ws.provider.url, "headers": {"X-Endpoint": name}}
            for name in ("revoked", "north", "south")
        ],
        limits={"budget": 1.0, "budget_per": "month", "turns": 3, "repairs": 1, "max_failed": 9},
    )
    ws.preview(1)
    assert ws.run(budget=0.002).stopped == "budget"
    ws.run()


def make_requests(ws):
    """Answer rows that have no ids and bring their own requests, and restore the journal from the output once."""

    def answer(request):
        if request.prompt == "choices":
            choices = [
                {
                    "index": index,
                    "message": {"role": "assistant", "content": f"Choice {index}", "reasoning_content": "Hm."},
                    "logprobs": {"content": [{"token": "Choice", "logprob": -0.5}]},
                    "finish_reason": "stop",
                }
                for index in range(2)
            ]
            body = {"id": "done", "model": MODEL, "choices": choices, "usage": USAGE}
            return RawResponse([json.dumps(body).encode()], "application/json")
        if request.prompt == "substituted":
            return MockAnswer(model="Amara Quick", headers={"x-syntic-model-downgraded": "true"})
        return MockAnswer(
            f"{request.prompt} {request.occurrence}",
            finish_reason="length" if request.prompt == "truncated" else "stop",
        )

    ws.provider.script = answer
    rows = [{"prompt": prompt} for prompt in ("same", "same", "substituted", "truncated")]
    ws.job(
        rows,
        samples=2,
        allow_fallback=True,
        allow_truncated=True,
        endpoints=[{"name": "only", "base_url": ws.provider.url}],
        limits={"concurrency": 1},
    )
    options = {"params": {"temperature": 0.25}}
    ws.run(**options)
    ws.lose_journal()
    ws.input([*rows, {"prompt": "choices", "n": 2, "logprobs": True, "temperature": 1, "seed": 7, "colour": "red"}])
    ws.run(**options)
    return {"options": options}


def make_dictionaries(ws):
    """Store enough text for both kinds of compression dictionary: a trained one, and one of a few long records."""

    def answer(request):
        # The run learns this cap on requests in flight, and stores it.
        if ws.provider.in_flight > 3:
            return MockError(429)
        is_long = request.prompt in ("p20", "p21", "p22", "p23", "p24")
        return MockAnswer(
            "A long answer. " * 5000 if is_long else None, usage=USAGE, delay_s=0.05 + request.number % 7 / 100
        )

    ws.provider.script = answer
    ws.job(
        named_rows(*(f"p{number}" for number in range(70))),
        system="Keep to the style guide. " * 156,
        prompt="{{ name }}",
    )
    ws.run()


def make_history(ws):
    """Replace every answer in a second run, undo a third run, and end with the second job in place again."""
    ws.provider.script = answer_with_title
    ws.write("models.py", TITLE_MODEL)
    ws.write("leaf.gif", PIXEL)
    ws.input(named_rows("rose", "fern"))
    settings = {"schema": "models.py:Listing", "images": ["leaf.gif"], "prices": PRICES, "limits": {"concurrency": 1}}
    for tone in ("Plain", "Warm", "Loud"):
        ws.job(prompt=tone + " {{ name }}", **settings)
        ws.run()
    ws.undo()
    ws.job(prompt="Warm {{ name }}", **settings)
    ws.run()


def make_unconfirmed(ws):
    """Read a folder, and stop just after the output has been replaced, before the journal has been told so."""

    def replace_and_stop(draft, target):
        draft.rename(target)
        raise KilledError

    ws.write("notes/rose.txt", "Rose")
    ws.write("notes/fern.txt", "Fern")
    ws.write("notes/leaf.gif", PIXEL)
    ws.job(input="notes", prompt="{{ text }}", prices=PRICES)
    with mock.patch.object(Path, "replace", replace_and_stop), suppress(KilledError):
        ws.run()


def copy_journal(ws, target):
    with closing(sqlite3.connect(ws.folder / JOURNAL)) as live, closing(sqlite3.connect(target)) as copy:
        live.backup(copy)


def make_killed(ws):
    """Leave a request in flight, after a reply that called two tools. An earlier answer had to be tidied."""

    def answer(request):
        if request.prompt == "fenced":
            return MockAnswer('```json\n{"title": "Fenced"}\n```', usage=USAGE)
        if request.occurrence == 1:
            calls = [make_tool_call(f"call-{name}", "stock", json.dumps({"name": name})) for name in ("rose", "fern")]
            return MockAnswer(tool_calls=calls, usage=USAGE)
        copy_journal(ws, snapshot)
        return answer_with_title(request)

    snapshot = ws.folder / "snapshot"
    ws.provider.script = answer
    ws.write("tools.py", STOCK_TOOL)
    ws.write("schema.json", TITLE_SCHEMA)
    ws.job(named_rows("fenced"), prompt="{{ name }}", tools=["tools.py:stock"], schema="schema.json", prices=PRICES)
    ws.run()
    output = (ws.folder / "out.parquet").read_bytes()
    ws.input(named_rows("fenced", "killed"))
    ws.run()
    ws.lose_journal()
    snapshot.rename(ws.folder / JOURNAL)
    ws.write("out.parquet", output)


def make_fixed_prompt(ws):
    """Ask for two choices with a prompt that prints no column."""
    ws.provider.script = answer_with_title
    ws.job(named_rows("rose"), provider="openai", prompt="Name a plant.", params={"n": 2}, prices=PRICES)
    ws.run()


def make_absent_name(ws):
    """Change the prompt so that it prints a name which no row has, and which leaves the request as it was."""
    ws.provider.script = answer_with_title
    ws.job([{"id": "rose", "plant": {"name": "rose"}}], prompt="{{ plant.name }}", prices=PRICES)
    ws.run()
    ws.job(prompt="{{ plant.name }}{{ plant.height }}", prices=PRICES)
    ws.run()


def make_unfinished(ws):
    """Leave work undone: a rejected text, an undone answer, an edit that fails a new check, and a killed run."""

    def answer(request):
        if request.prompt == "calling":
            return MockAnswer(tool_calls=[make_tool_call("call-1", "stock", "{}")], usage=USAGE)
        if request.prompt == "substituted":
            return MockAnswer(model="Amara Quick", headers={"x-syntic-model-downgraded": "true"}, usage=USAGE)
        if request.prompt == "stale, changed":
            return MockError(400, "too_many_messages")
        if request.prompt == "killed":
            copy_journal(ws, snapshot)
        return MockAnswer(usage=USAGE)

    def write_input(*more, **prompts):
        names = ["rejected", "edited", "withheld", "calling", "substituted", "stale", *more]
        rows = [{"id": name, "prompt": prompts.get(name, name)} for name in names]
        rows[3]["tools"] = [{"type": "function", "function": {"name": "stock", "parameters": {"type": "object"}}}]
        ws.input(rows)

    snapshot = ws.folder / "snapshot"
    ws.provider.script = answer
    settings = {"review": "optional", "allow_fallback": True, "fill": {"text": "{{ content }}"}, "prices": PRICES}
    settings["limits"] = {"concurrency": 1, "max_failed": 9}
    ws.job(**settings)
    write_input()
    ws.run()
    ws.decide(edited={"content": "By hand"}, withheld={"content": "By hand!"}, calling="approve", substituted="approve")
    ws.write("other.csv", "id,text\nedited,Old text\n")
    ws.fill("import.csv", input="other.csv")

    ws.write("rules.py", NO_SHOUTING)
    ws.job(check="rules.py:check", **settings)
    changes = {"edited": "edited, changed", "stale": "stale, changed"}
    write_input("undone", **changes)
    ws.run()
    ws.undo()
    ws.decide(rejected={"decision": "reject", "note": "Too dull."})

    # The journal is copied while a request is in flight, which is the state that a kill would leave.
    output = (ws.folder / "out.parquet").read_bytes()
    write_input("undone", "killed", **changes)
    ws.retry(ids=["killed"])
    ws.lose_journal()
    snapshot.rename(ws.folder / JOURNAL)
    ws.write("out.parquet", output)
    ws.decide(stale="approve")
    (ws.folder / "sheet.csv").unlink()


def make_openai_batch(ws):
    """Leave a batch open that holds a repair, a second try, and the request of a row that has left the input."""

    def answer(request):
        if request.prompt == "repaired":
            return MockAnswer('{"title": "Buy now!"}', usage=USAGE)
        return MockError(500) if request.prompt == "retried" else answer_with_title(request)

    def disturb(method, path):
        """Lose the reply to every other upload, so that each batch may have left a stray file."""
        is_upload = method == "POST" and path == "/files"
        return MockError(500) if is_upload and next(uploads) % 2 else None

    uploads = count(1)
    rows = [*named_rows("answered", "repaired", "retried"), {"id": "repaired again", "name": "repaired"}]
    ws.provider.script = answer
    ws.provider.after = disturb
    ws.provider.keeps_batches_open = True
    ws.write("rules.py", NO_SHOUTING)
    ws.write("schema.json", TITLE_SCHEMA)
    ws.write("leaf.gif", PIXEL)
    ws.batch_job(
        rows,
        dedupe=True,
        limits={"wait": 0, "budget": 1.0},
        prompt="{{ name }}",
        images=["leaf.gif"],
        schema="schema.json",
        check="rules.py:check",
        endpoints=[{"name": "main", "base_url": ws.provider.url}],
    )
    ws.run()
    ws.provider.process_batches(ending="completed")
    ws.input([*rows, *named_rows("removed")])
    ws.run()
    ws.input(rows)
    ws.run()


def make_anthropic_batch(ws):
    """Leave a batch open whose id is only a guess, because the reply was lost, and rows that wait for room."""
    cache_usage = {"cache_creation_input_tokens": 30, "cache_creation": {"ephemeral_1h_input_tokens": 20}}
    ws.provider.script = lambda request: replace(answer_with_title(request), usage=cache_usage)
    ws.batch_job(named_rows("answered"), limits={"wait": 0}, prompt="{{ name }}", params={"max_tokens": 50, "seed": 1})
    ws.run(batch=False, api="messages")
    ws.provider.keeps_batches_open = True
    ws.provider.max_queued_requests = 2

    def lose_reply(method, path):
        return MockError(500) if method == "POST" and ws.provider.batches else None

    ws.provider.after = lose_reply
    ws.input(named_rows("answered", "rose", "fern", "yew", "box"))
    ws.run()


SCENARIOS = {
    "shop": make_shop,
    "endpoints": make_endpoints,
    "requests": make_requests,
    "dictionaries": make_dictionaries,
    "history": make_history,
    "unconfirmed": make_unconfirmed,
    "killed": make_killed,
    "fixed_prompt": make_fixed_prompt,
    "absent_name": make_absent_name,
    "unfinished": make_unfinished,
    "openai_batch": make_openai_batch,
    "anthropic_batch": make_anthropic_batch,
}


def start_provider(scenario):
    return MockBatchProvider(scenario.split("_")[-2]) if scenario.endswith("_batch") else MockProvider()


def as_plain_json(value):
    return json.loads(json.dumps(value, default=str))


def unpack_archive(ws, archive):
    """Put an archive's files into the workspace, and point its job at the workspace's provider."""
    with tarfile.open(archive) as tar:
        for member in tar:
            ws.write(member.name, tar.extractfile(member).read())
    ws.write("job.toml", (ws.folder / "job.toml").read_text().replace(URL_PLACEHOLDER, ws.provider.url))


def unpack_scenario(ws, version, scenario):
    """Put a stored job into the workspace, and its open batches into the provider. Return what was recorded."""
    unpack_archive(ws, FORMATS / version / f"{scenario}.tar.gz")
    recorded = json.loads((ws.folder / "recorded.json").read_text())
    for batch in recorded["batches"]:
        ws.provider.batches[batch["id"]] = MockBatch(**batch)
    for key, (name, text) in recorded["files"].items():
        ws.provider.files[key] = (name, text.encode())
    if recorded["batches"]:
        # The ids that the mock gives out from now on must differ from the stored ones.
        ws.provider._numbers = count(100)
    return recorded
