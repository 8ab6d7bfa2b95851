"""The jobs whose files are stored for format 3, which cover the features that came with it."""

import json
from unittest import mock

import openpyxl
from browser import CHROMIUM, open_narrow_page, visit
from judges import give_verdict, is_for_judge, judge_table
from packed import with_packs
from provider import MockAnswer, MockError, make_tool_call
from stored import STOCK_TOOL, TITLE_SCHEMA, USAGE, answer_with_title, named_rows, write_csv
from workspace import MODEL, PRICES

from bulkgen.plan.commit import _update_last_run

SECOND_MODEL = "Expert"
ALL_PRICES = dict.fromkeys([MODEL, SECOND_MODEL, judge_table()["model"]], PRICES[MODEL])
ONE_AT_A_TIME = {"concurrency": 1, "max_failed": 9, "repairs": 1}
WRITING_STEP = {"prompt": "{{ Name }}{{ Body }}", "review": "optional"}
FRENCH_STEP = {"prompt": "{{ lang }} {{ blurb }}", "each": {"lang": ["fr"]}}


def answer_or_judge(request):
    """Judge an answer, or write one that fails in the way that its prompt names, whatever the repairs say."""
    if is_for_judge(request):
        return give_verdict(request)
    name = next(message["content"] for message in request.messages if message["role"] == "user")
    if name == "tool" and request.messages[-1]["role"] == "user":
        return MockAnswer(tool_calls=[make_tool_call("call-1", "stock", '{"name": "fern"}')], usage=USAGE)
    flaw = {"numbered": " of 45 cm", "boastful": " with magic"}.get(name, "")
    return MockAnswer(f"About {name}{flaw}, take {'I' * request.occurrence}", usage=USAGE)


def answer_packs(request):
    """Answer packs and single rows. The first model is unsure of one row, and gives another no answer in a pack."""

    def answer_row(row):
        name = row.prompt
        if name == "dropped" and row.body is not request.body:
            return MockAnswer("", usage=USAGE)
        title = f"{name} by {row.body['model']}"
        is_unsure = name == "unsure" and row.body["model"] == MODEL
        return MockAnswer(json.dumps({"title": "?" if is_unsure else title}), usage=USAGE)

    return give_verdict(request) if is_for_judge(request) else with_packs(answer_row)(request)


def save_from_page(ws, name, **decisions):
    """Press the buttons of the review page for these rows, and save its file after each."""
    with open_narrow_page() as page:
        visit(page, ws.review("review.html", with_decided=True))
        for row_id, button in decisions.items():
            card = page.locator(".row").filter(has=page.get_by_role("heading", name=row_id, exact=True))
            card.get_by_role("button", name=button, exact=True).click()
            with page.expect_download() as download:
                page.click("#save")
            download.value.save_as(ws.folder / name)
    CHROMIUM.close()
    (ws.folder / "review.html").unlink()


def edit_workbook(ws, name, **edits):
    """Write a review sheet, and enter these cells for each row."""
    path = ws.review(name, with_decided=True)
    workbook = openpyxl.load_workbook(path)
    header, *lines = workbook.worksheets[0].iter_rows()
    for line in lines:
        cells = {heading.value: cell for heading, cell in zip(header, line, strict=True)}
        for column, value in edits.get(cells["id"].value, {}).items():
            cells[column].value = value
    workbook.save(path)


def make_judged(ws):
    """Check and judge texts, apply editors' decisions, and leave a workbook and a page's file with the editors."""
    rows = named_rows("rose", "fern", "yew", "box", "ivy", "numbered", "boastful", "tool")
    ws.provider.script = answer_or_judge
    ws.write("tools.py", STOCK_TOOL)
    ws.job(
        [*rows, *named_rows("removed")],
        prompt="{{ name }}",
        system="Write plainly.",
        tools=["tools.py:stock"],
        checks={"numbers": True, "forbid": "{% if name == 'numbered' %}cm{% endif %}"},
        judge=judge_table(),
        review="flagged",
        params={"service_tier": "flex"},
        publish={"decisions": "inbox"},
        prices=ALL_PRICES,
        limits=ONE_AT_A_TIME,
    )
    ws.run()
    save_from_page(ws, "inbox/first.csv", rose="Approve", yew="Reject")
    ws.run()
    ws.decide(fern={"content": "By hand"}, box={"note": "Check this."}, removed={"content": "Gone"})
    (ws.folder / "sheet.csv").unlink()
    ws.input(rows)
    ws.run()
    for prompt in ("Briefly {{ name }}", "Loudly {{ name }}"):
        ws.retry(ids=["ivy"], prompt=prompt)
    ws.undo()
    ws.run()
    edit_workbook(ws, "sheet.xlsx", numbered={"content": "A tall plant"}, box={"decision": "reject", "note": "Dull."})
    save_from_page(ws, "saved.csv", boastful="Approve", tool="Reject")


def make_steps(ws):
    """Take a shop's export through two steps and `fill`, after removing a third step, and renew two texts."""

    def product(handle, sku, body=""):
        return {"Handle": handle, "SKU": sku, "Name": handle, "Body": body, "French": ""}

    def write_job(**steps):
        fill = {"Body": "{{ blurb }}", "French": "{{ french }}"}
        ws.job(input="products.csv", group="Handle", steps=steps, fill=fill, prices=PRICES, limits=ONE_AT_A_TIME)

    def answer(request):
        if request.prompt == "yew":
            return MockError(400, "too_many_messages")
        return MockAnswer(f"{request.prompt} grows well in any sunny garden, take {request.occurrence}", usage=USAGE)

    ws.provider.script = answer
    products = [product("rose", "R1", " red"), product("rose", "R2"), product("fern", "F1"), product("yew", "Y1")]
    write_csv(ws, "products.csv", products)
    ws.write("products.csv", (ws.folder / "products.csv").read_bytes().rstrip())
    write_job(blurb=WRITING_STEP, french=FRENCH_STEP, label={"prompt": "Label {{ Name }}"})
    ws.run()
    write_job(blurb=WRITING_STEP, french=FRENCH_STEP)
    ws.run()
    for path in ws.folder.glob("out.label.*"):
        path.unlink()
    ws.fill("import.csv")
    ws.retry(ids=["fern"], step="blurb")
    ws.run()
    ws.write("products.csv", ws.fill("import.csv"))
    ws.run()
    ws.retry(ids=["rose"], step="blurb")
    ws.run()
    ws.fill("import.csv")


def make_packs(ws):
    """Pack rows, of which two are equal, one is left out of its pack's reply, and one goes to a second model."""
    ws.provider.script = answer_packs
    ws.write("schema.json", TITLE_SCHEMA)
    ws.job(
        [*named_rows("rose", "unsure", "dropped", "fern"), {"id": "rose again", "name": "rose"}],
        prompt="{{ name }}",
        schema="schema.json",
        pack=4,
        dedupe=True,
        escalate={"model": SECOND_MODEL, "when": "title == '?'"},
        prices=ALL_PRICES,
        limits=ONE_AT_A_TIME,
    )
    ws.run()


def make_upgraded(ws):
    """Keep answers whose hashes have a delivery field under a new prompt and a new judge, and learn a price."""

    def forget_fields(last_run, plan):
        _update_last_run(last_run, plan)
        last_run.hashed_delivery_fields = None

    def write_job(**keys):
        connection = {"provider": "openrouter", "api_key_env": "", "model": "new/model"}
        ws.job(named_rows("rose", "fern"), limits={"budget": 1.0}, **connection, **keys)

    ws.provider.script = lambda request: MockAnswer(usage=USAGE | {"cost": 0.001})
    write_job(prompt="{{ name }}", params={"service_tier": "flex"})
    # This run hashes every field, as versions before 0.3.0 did.
    with (
        mock.patch("bulkgen.prompts.request.DELIVERY_FIELDS", frozenset()),
        mock.patch("bulkgen.plan.commit._update_last_run", forget_fields),
    ):
        ws.run()
    write_job(prompt="{{ name }}", params={"service_tier": "priority"})
    ws.run()
    write_job(prompt="Describe {{ name }}", params={"service_tier": "priority"}, judge=judge_table())
    ws.run(on_change="keep")


def make_chain(ws):
    """Read the output of another job, which has since replaced one text and failed to renew another."""

    def answer(request):
        return MockError(400, "too_many_messages") if "ferns" in request.prompt else answer_with_title(request)

    ws.provider.script = answer
    keys = {"prices": PRICES, "limits": ONE_AT_A_TIME}
    ws.job(named_rows("rose", "fern"), "first.toml", output="first.parquet", prompt="{{ name }}", **keys)
    ws.job(input="first.parquet", prompt="French {{ content }}", **keys)
    for rows in (named_rows("rose", "fern"), [{"id": "rose", "name": "roses"}, {"id": "fern", "name": "fern"}]):
        ws.input(rows)
        ws.run("first.toml")
        ws.run()
    ws.retry("first.toml", ids=["fern"])
    with mock.patch.object(ws.provider, "script", lambda request: MockError(400, "too_many_messages")):
        ws.run()
    for path in [ws.folder / "first.toml", *ws.folder.glob("first.parquet.*")]:
        path.unlink()


def make_refused(ws):
    """Keep unusable replies to rows that have no ids, and have the guard refuse an input before it is put right."""

    def answer(request):
        if request.prompt == "truncated":
            return MockAnswer('{"title": "Cut', finish_reason="length", usage=USAGE)
        if request.messages[-1]["role"] == "tool" or request.prompt == "looping":
            calls = [make_tool_call(f"call-{request.occurrence}", "stock", '{"name": "fern"}')]
            return MockAnswer(tool_calls=calls, usage=USAGE)
        return answer_with_title(request)

    rows = [{"name": name} for name in ("rose", "truncated", "looping", "fern", "yew")]
    ws.provider.script = answer
    ws.write("tools.py", STOCK_TOOL)
    ws.write("schema.json", TITLE_SCHEMA)
    ws.job(
        rows, prompt="{{ name }}", tools=["tools.py:stock"], schema="schema.json", limits={"turns": 2, "max_failed": 9}
    )
    ws.run()
    ws.input([{"name": f"other {row['name']}"} for row in rows])
    with mock.patch("bulkgen.plan.guard.ALWAYS_ALLOWED_CHANGES", 1):
        ws.refusal()
    ws.input(rows)


def answer_without_schema(request):
    """Answer as `answer_packs` does, at a server that refuses to enforce the job's schema."""
    is_refused = not is_for_judge(request) and request.body.get("response_format", {}).get("type") == "json_schema"
    return MockError(400, message="response_format is not supported.") if is_refused else answer_packs(request)


def refuse_large_batch(bodies):
    refusal = {"code": "token_limit_exceeded", "message": "Limit: 2,000 enqueued tokens."}
    return [refusal] if len(json.dumps(bodies)) > 12_000 else []


def make_mixed_batch(ws):
    """Leave batches open with a pack, a verdict and an escalation, at a provider that refuses the schema."""

    def run_with(*names):
        rows.extend(named_rows(*names))
        ws.input(rows)
        ws.run()

    rows = []
    ws.provider.script = answer_without_schema
    ws.provider.keeps_batches_open = True
    ws.provider.validate = refuse_large_batch
    ws.write("schema.json", TITLE_SCHEMA)
    ws.batch_job(
        prompt="{{ name }}",
        schema="schema.json",
        pack=3,
        judge=judge_table(),
        escalate={"model": SECOND_MODEL, "when": "title == '?'"},
        prices=ALL_PRICES,
        limits={"wait": 0, "budget": 1.0},
    )
    rows.append({"id": "long", "name": "long " * 3000})
    run_with()
    run_with("rose")
    for _ in range(4):
        ws.provider.process_batches(ending="completed")
        ws.run()
    run_with("unsure", "dropped", "fern")
    ws.provider.process_batches(ending="completed")
    run_with("yew", "box")
    ws.retry(ids=["rose"], prompt="Briefly {{ name }}")


def make_bucket(ws, bucket):
    """Keep a job on S3, and replace one answer, which only the journal's copy remembers."""
    ws.provider.script = answer_with_title
    ws.input(named_rows("rose", "fern"))
    bucket.store.put("in.jsonl", (ws.folder / "in.jsonl").read_bytes())
    ws.job(input=bucket.url("in.jsonl"), output=bucket.output, prompt="{{ name }}", prices=PRICES)
    ws.run()
    ws.retry(ids=["rose"])


SCENARIOS = {
    "judged": make_judged,
    "steps": make_steps,
    "packs": make_packs,
    "upgraded": make_upgraded,
    "chain": make_chain,
    "refused": make_refused,
    "mixed_openai_batch": make_mixed_batch,
}
