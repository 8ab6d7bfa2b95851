"""The jobs in jobs/, run from a copy that points them at a test server."""

import json
import os
import re
import shutil
import subprocess

import openpyxl
import pytest
from provider import API_KEY, MockAnswer, make_tool_call
from workspace import COMMAND, ROOT

LISTING = {"title": "A fine plant", "bullets": ["Hardy", "Scented"], "tags": ["garden"], "care": None}


@pytest.fixture
def checkout(ws, provider):
    folder = ws.folder / "bulkgen"
    for name in ("jobs", "sample_data"):
        shutil.copytree(ROOT / name, folder / name)
    for job in folder.glob("jobs/*.toml"):
        job.write_text(f'base_url = "{provider.url}"\n{job.read_text()}')
    return folder


def webhook_variables(webhook):
    return {"HEARTBEAT_URL": webhook.table["on_success"], "CHAT_WEBHOOK_URL": webhook.table["on_failure"]}


def test_the_catalogue_and_its_translation(ws, checkout):
    assert ws.run(checkout / "jobs/catalogue.toml", limit=30).ok == 30
    french = ws.run(checkout / "jobs/french.toml")
    assert (french.ok, french.skipped) == (30, 170)


def test_the_shop_job_enforces_its_glossary(ws, provider, checkout):
    def script(request):
        if request.prompt.startswith("Describe"):
            return MockAnswer("An apron for the garden.")
        return MockAnswer("Un tablier de jardin." if request.occurrence > 1 else "Une blouse.")

    provider.script = script
    assert ws.run(checkout / "jobs/shop.toml", limit=1, review="optional").steps["translate"].ok == 1
    assert 'must contain "tablier de jardin"' in provider.requests[2].messages[-1]["content"]


def test_the_questions_job_grades_an_answer_to_each_question(ws, provider, checkout):
    questions = ["Is it heavy?", "Does it last?", "Can I wash it?"]
    replies = {
        "Write": json.dumps({"questions": questions}),
        "Facts": "I do not know.",
        "Grade": json.dumps({"reason": "Honest.", "score": 4}),
    }
    provider.script = lambda request: MockAnswer(replies[request.prompt[:5]])
    for line in re.findall(r"^# +bulkgen (.+)", (checkout / "jobs/questions.toml").read_text(), re.M):
        ws.cli(*line.split(), cwd=checkout)
    pairs = [json.loads(line) for line in (checkout / "pairs.jsonl").read_text().splitlines()]
    grade = json.loads(replies["Grade"])
    assert pairs == [{"question": question, "answer": "I do not know.", "grade": grade} for question in questions] * 6
    assert len(provider.requests) == 6 + 18 + 18


def test_the_topics_job_is_compared_and_then_sent_in_packs(ws, provider, checkout):
    labels = {row["message"]: row["label"] for row in ws.table(checkout / "sample_data/messages.csv")}

    def script(request):
        if request.prompt in labels:
            return MockAnswer(json.dumps({"topic": labels[request.prompt]}))
        items = json.loads(request.prompt)["items"]
        answers = [{"id": item["id"], "answer": {"topic": labels[item["prompt"]]}} for item in items]
        return MockAnswer(json.dumps({"items": answers}))

    provider.script = script
    for line in re.findall(r"^# +bulkgen (.+)", (checkout / "jobs/topics.toml").read_text(), re.M):
        ws.cli(*line.split(), cwd=checkout)
    assert ws.column("topic", checkout / "out/topics.parquet") == list(labels.values())
    assert len(provider.requests) == 20 + 2 + 8


def test_the_prompts(ws, provider, checkout):
    provider.script = lambda request: MockAnswer(usage={"cost": 0.001})
    assert ws.run(checkout / "jobs/prompts.toml").cost_usd == pytest.approx(0.008)


@pytest.mark.parametrize("bullet, expected", [("Cures colds", "cures"), ("Lasts 99 years", "99"), ("hardy.", "same")])
def test_the_listing_s_rules(ws, provider, checkout, bullet, expected):
    provider.script = lambda request: MockAnswer(
        json.dumps(LISTING | {"bullets": ["Hardy", bullet]} if request.occurrence == 1 else LISTING)
    )
    assert ws.run(checkout / "jobs/listing.toml", limit=1).ok == 1
    assert expected in provider.requests[1].messages[-1]["content"]


def test_the_stock_tool(ws, provider, checkout):
    def script(request):
        sku = re.search(r"SKU (\S+)\)", request.prompt)[1]
        calls = [
            make_tool_call(town, "check_stock", json.dumps({"sku": sku, "warehouse": town}))
            for town in ("leeds", "bristol")
        ]
        return (
            MockAnswer(tool_calls=calls)
            if request.occurrence == 1
            else MockAnswer(",".join([sku, *(str(json.loads(m["content"])["units"]) for m in request.messages[-2:])]))
        )

    provider.script = script
    assert ws.run(checkout / "jobs/stock.toml").ok == 20
    answers = set(filter(None, ws.column("content", checkout / "out/stock.parquet")))
    assert answers < set((checkout / "sample_data/stock.csv").read_text().splitlines())


@pytest.mark.parametrize("scheduler", ["cron", "systemd"])
def test_the_nightly_job_runs_as_its_scheduler_would_run_it(ws, checkout, webhook, scheduler):
    variables = {"SYNTIC_API_KEY": API_KEY} | webhook_variables(webhook)
    (checkout / ".venv").symlink_to(COMMAND.parent.parent)
    environment = {"HOME": str(ws.folder), "PATH": "/usr/bin:/bin"}
    if scheduler == "cron":
        ws.write(".config/bulkgen.env", "".join(f"{name}='{value}'\n" for name, value in variables.items()))
        line = (checkout / "jobs/nightly.crontab").read_text().splitlines()[-1]
        assert "%" not in line, "cron would turn it into a newline"
        command = ["/bin/sh", "-c", line.split(None, 5)[5]]
    else:
        environment |= variables
        line = re.search(r"^ExecStart=(.*)", (checkout / "jobs/nightly.service").read_text(), re.M)[1]
        command = [word.replace("%h", str(ws.folder)) for word in line.split()]
    done = subprocess.run(
        command, env=environment, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert webhook.take("on_success")["ok"] == len(ws.table(checkout / "out/nightly/import.csv")) == 196


def test_the_container_job_takes_decisions_that_another_machine_applied(ws, checkout, webhook, bucket, monkeypatch):
    dockerfile = (checkout / "jobs/Dockerfile").read_text()
    job, name = re.search(r"^COPY (jobs/\S+) (\S+)", dockerfile, re.M).groups()
    shutil.copy(checkout / job, ws.folder / name)
    bucket.store.put("shop/shop.csv", (checkout / "sample_data/shop.csv").read_bytes())
    monkeypatch.setenv("SHOP_URL", bucket.url("shop"))
    variables = webhook_variables(webhook) | {"KEY_FILE": str(ws.write("syntic.key", API_KEY))}

    def run_container(state_folder):
        arguments = json.loads(re.search(r"^CMD (.*)", dockerfile, re.M)[1])
        done = ws.cli(*arguments, env=os.environ | variables | {"STATE_DIR": ws.at(state_folder)})
        assert done.stdout + done.stderr == ""
        return webhook.take("on_success")

    assert run_container("monday")["waiting"] == 6 and b"</html>" in bucket.read("shop/review.html")
    editor = ws.open_job(checkout / job)
    editor.review("sheet.csv")
    line = ws.table("sheet.csv")[0]
    ws.write("sheet.csv", f"id,content,decision,seen\n{line['id']},Waxed and warm.,,{line['seen']}\n")
    editor.apply("sheet.csv")
    assert run_container("tuesday")["ok"] == 1 and b"<p>Waxed and warm.</p>" in bucket.read("shop/import.csv")
    assert len(ws.provider.requests) == 6


def test_the_shop_job_from_drafts_to_the_import_file(ws, provider, checkout):
    texts = ["A waxed apron.", "Un tablier de jardin.", "Eine Gartenschürze."]
    provider.script = lambda request: MockAnswer(texts[("French" in request.prompt) + 2 * ("German" in request.prompt)])
    for line in re.findall(r"^# +bulkgen (.+?)  ", (checkout / "jobs/shop.toml").read_text(), re.M):
        printed = ws.cli(*line.split(), cwd=checkout).stdout
        assert ("Run the job again" in printed) == line.startswith("apply")
        if line.startswith("review"):
            book = openpyxl.load_workbook(checkout / "sheet.xlsx")
            book.active.cell(2, [cell.value for cell in book.active[1]].index("decision") + 1, "approve")
            book.save(checkout / "sheet.xlsx")
    first = ws.table(checkout / "import.csv")[0]
    assert [first[f"Body ({name})"] for name in ("HTML", "French", "German")] == [f"<p>{text}</p>" for text in texts]
    assert len(provider.requests) == 6 + 2
    apron = next(request for request in provider.requests if "Potting apron" in request.prompt)
    assert "S, M, L" in apron.prompt and apron.messages[0]["content"].startswith("You write for a garden shop.")
    french = next(request for request in provider.requests if "French" in request.prompt)
    assert "tablier" in french.prompt and "trowel" not in french.prompt
