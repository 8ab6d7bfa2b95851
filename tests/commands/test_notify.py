"""`[notify]` sends one notice for each ending, and gives nothing away."""

import asyncio
import re
import socket
import threading
from base64 import b64encode

import pytest
from provider import API_KEY, MockAnswer, MockError
from webhook import WEBHOOK_TOKEN
from workspace import MODEL, PRICES, WorkspaceJob, product_rows, prompt_rows

import bulkgen
from bulkgen.commands.unattended.notify import ENDING_BY_STOP_REASON, name_job
from bulkgen.commands.unattended.webhooks import adapt_notice
from bulkgen.io.locks import hold_lock
from bulkgen.runtime import EXIT_CODE_BY_STOP_REASON, Interrupts

STEPS = {"describe": {"prompt": "{{ name }}"}, "shorten": {"prompt": "Shorten {{ describe }}"}}


def files_with_token(ws):
    return [path.name for path in ws.folder.iterdir() if WEBHOOK_TOKEN.encode() in path.read_bytes()]


def test_a_run_and_a_retry_each_report_their_summary(ws, provider, webhook):
    provider.script = lambda request: (
        MockError(400, "bad", request.prompt) if request.prompt == "topic 1" else MockAnswer()
    )
    ws.job(prompt_rows(3), notify=webhook.table, prices=PRICES, headers={"X-Team": "seeds"})
    summary = ws.run()
    headers = webhook.notices[0].headers
    assert "X-Team" not in headers and API_KEY not in str(headers)
    notice = webhook.take("on_failure")
    text = notice.pop("text")
    assert text.startswith("The bulkgen job job.toml finished with failed rows: 2 of 3 rows ready, 1 failed, at a cost")
    assert notice == summary.row_counts | {"exit_code": 3, "stopped": None, "cost_usd": summary.cost_usd}
    provider.script = lambda request: MockAnswer()
    ws.retry()
    assert webhook.take("on_success")["ok"] == 3


def test_other_commands_send_nothing_and_need_no_variable(ws, webhook):
    ws.job(prompt_rows(2), notify={"on_success": webhook.table["on_success"], "on_failure": "${ABSENT_HOOK}"})
    ws.plan()
    ws.preview(1)
    ws.status()
    assert not webhook.notices


def test_steps_send_one_notice_for_the_whole_job(ws, webhook):
    ws.job(product_rows(2), id="sku", steps=STEPS, notify=webhook.table)
    ws.run(step="describe")
    webhook.take("on_success")
    ws.run()
    assert webhook.take("on_success")["ok"] == 2
    ws.job(id="sku", steps={"describe": STEPS["describe"] | {"notify": webhook.table}})
    with pytest.raises(bulkgen.JobError, match="belongs to the whole job"):
        ws.load()


def test_python_keywords_keep_the_url_out_of_files_and_reprs(ws, provider, webhook):
    options = {"provider": "syntic", "model": MODEL, "base_url": provider.url, "output": ws.folder / "out.parquet"}
    job = bulkgen.Job(prompt_rows(2), notify=webhook.table, **options)
    summary = asyncio.run(job.arun())
    assert webhook.take("on_success")["text"].startswith("The bulkgen job finished: 2 of 2 rows ready.")
    job.report()
    assert not files_with_token(ws) and WEBHOOK_TOKEN not in repr((job, summary))
    job.run(notify={})
    assert not webhook.notices


def test_the_job_s_own_code_cannot_leak_the_url(ws, provider, webhook):
    def check(row, answer):
        raise ConnectionError(f"Cannot reach {webhook.table['on_failure']}")

    ws.job(prompt_rows(1))
    with pytest.raises(bulkgen.BulkgenError) as raised:
        ws.run(check=check, notify=webhook.table)
    assert webhook.take("on_failure")["exit_code"] == 1
    assert WEBHOOK_TOKEN not in str(raised.value) and not files_with_token(ws)


@pytest.mark.parametrize("keys", [{"modle": "x"}, {"input": "gone.csv"}, {"limits": {"budget": "much"}}])
def test_a_mistake_in_the_job_is_reported(ws, webhook, keys):
    ws.job(prompt_rows(1), notify=webhook.table, **keys)
    with pytest.raises(bulkgen.JobError):
        ws.open_job().run()
    notice = webhook.take("on_failure")
    assert "mistake" in notice.pop("text") and notice.pop("exit_code") == 2 and set(notice.values()) == {None}


def test_a_flag_that_cannot_be_parsed_is_reported(ws, webhook):
    ws.job(prompt_rows(1), notify=webhook.table)
    ws.cli("run", "--budgte", "5", "job.toml", code=2)
    assert webhook.take("on_failure")["exit_code"] == 2


@pytest.mark.parametrize("url", ["${ABSENT_HOOK}", "${EMPTY_HOOK}", f"hooks/{WEBHOOK_TOKEN}", [WEBHOOK_TOKEN]])
def test_an_unusable_url_refuses_the_run_and_is_reported_to_the_other(ws, provider, webhook, monkeypatch, url):
    monkeypatch.setenv("EMPTY_HOOK", "")
    ws.job(prompt_rows(1), notify=webhook.table | {"on_success": url})
    with pytest.raises(bulkgen.JobError, match=r"on_success|ABSENT_HOOK") as raised:
        ws.open_job().run()
    assert WEBHOOK_TOKEN not in str(raised.value) and not provider.requests
    assert webhook.take("on_failure")["exit_code"] == 2


def test_an_empty_default_makes_a_notice_optional(ws):
    ws.job(prompt_rows(1), notify={"on_success": "${ABSENT_HOOK:-}"})
    assert ws.run().ok == 1 and not ws.observer.warnings


@pytest.mark.parametrize("keys", [{"prompt": "{{ name }}"}, {"steps": STEPS}])
def test_a_refusal_by_the_guard_says_so(ws, webhook, keys):
    ws.job(product_rows(110), id="sku", **keys)
    ws.run()
    ws.input(product_rows(2))
    ws.refusal(notify=webhook.table)
    assert "would change too much" in webhook.take("on_failure")["text"]


def test_a_held_lock_and_an_interrupt_are_reported(ws, webhook):
    ws.job(prompt_rows(1), notify=webhook.table)
    with hold_lock(ws.folder / "out.parquet"), pytest.raises(bulkgen.LockedError):
        ws.run()
    assert webhook.take("on_failure")["exit_code"] == 6
    interrupts = Interrupts()
    interrupts.add()
    ws.run(interrupts=interrupts)
    notice = webhook.take("on_failure")
    assert (notice["exit_code"], notice["stopped"]) == (130, "signal")


def test_an_unexpected_exception_is_reported_without_its_text(ws, webhook, monkeypatch):
    def fail(*arguments):
        raise KeyError("topic 0")

    monkeypatch.setattr(WorkspaceJob, "_run", fail)
    ws.job(prompt_rows(1), notify=webhook.table)
    with pytest.raises(KeyError):
        ws.run()
    notice = webhook.take("on_failure")
    assert notice["exit_code"] == 1 and "unexpected" in notice["text"] and "topic" not in notice["text"]


def test_waiting_for_a_batch_is_a_success_and_another_stop_is_not(ws, batches, webhook):
    batches.keeps_batches_open = True
    ws.batch_job(prompt_rows(2), {"wait": 0}, notify=webhook.table)
    ws.run(budget=0)
    assert webhook.take("on_failure")["stopped"] == "budget"
    ws.run()
    assert webhook.take("on_success")["stopped"] == "batch"


def test_a_wait_for_a_batch_hides_neither_a_bad_sheet_nor_an_unwritten_file(ws, batches, webhook):
    batches.keeps_batches_open = True
    ws.batch_job(prompt_rows(2), {"wait": 0}, notify=webhook.table)
    ws.write("inbox/notes.pdf", "")
    ws.run(publish={"decisions": "inbox"})
    assert "editors' decisions" in webhook.take("on_failure")["text"]
    with pytest.raises(bulkgen.BulkgenError):
        ws.run(publish={"export": "in.jsonl/rows.csv"})
    notice = webhook.take("on_failure")
    assert (notice["exit_code"], notice["pending"]) == (1, 2) and "could not write" in notice["text"]


@pytest.mark.parametrize("keys", [{"prompt": "{{ name }}"}, {"steps": STEPS}])
def test_a_wait_for_a_batch_does_not_hide_failed_rows(ws, batches, webhook, keys):
    batches.script = lambda request: MockError(400, "bad", "No.") if request.prompt == "plant 0" else MockAnswer()
    ws.batch_job(product_rows(2), id="sku", **keys)
    ws.run()
    batches.keeps_batches_open = True
    ws.batch_job(product_rows(3), {"wait": 0}, id="sku", notify=webhook.table, **keys)
    assert ws.run().stopped == "batch"
    assert "has failed rows" in webhook.take("on_failure")["text"]
    ws.run(max_failed=1)
    webhook.take("on_success")
    ws.retry()
    webhook.take("on_success")


def test_a_missing_variable_of_on_failure_is_named_once(ws):
    ws.job(prompt_rows(1), notify={"on_failure": "${ABSENT_HOOK}"})
    assert "ABSENT_HOOK" in ws.refusal() and not ws.warnings
    ws.job(modle="x", notify={"on_failure": "${ABSENT_HOOK}"})
    with pytest.raises(bulkgen.JobError, match="modle"):
        ws.open_job().run()
    assert "ABSENT_HOOK" in ws.warnings


def test_a_run_that_leaves_rows_says_so(ws, webhook):
    ws.job(prompt_rows(2), notify=webhook.table)
    ws.run(limit=1)
    assert webhook.take("on_success")["text"].endswith("1 not answered yet. A later run sends the rest.")


def test_every_reason_to_stop_has_its_words():
    assert ENDING_BY_STOP_REASON.keys() == EXIT_CODE_BY_STOP_REASON.keys()


@pytest.mark.parametrize("stem", ["@here", "<!channel>", "[a](b)", "shop.example", "www", "#sales\n`x`", "_a_ *b*"])
def test_a_file_s_name_cannot_become_a_mention_or_a_link(stem):
    name = name_job(f"/srv/{stem}.toml")
    assert re.fullmatch(r"[\w -]+(\.toml)?", name) and "www." not in name and " _" not in name
    assert name_job("feeds/spring_sale.zip") == "The bulkgen job for spring_sale"


def test_chat_tools_that_need_another_form_get_it():
    notice = {"text": "Done.", "ok": 1}
    assert adapt_notice("https://chat.googleapis.com/v1/spaces/A/messages", notice) == {"text": "Done."}
    assert adapt_notice("https://discord.com/api/webhooks/1/a", notice)["content"] == "Done."
    (attachment,) = adapt_notice("https://prod-1.westus.logic.azure.com:443/workflows/a", notice)["attachments"]
    assert attachment["content"]["body"][0]["text"] == "Done."
    assert adapt_notice("https://notdiscord.com/", notice) == notice


@pytest.mark.parametrize("statuses, warns", [([500, 429, 204], False), ([404] * 3, True), ([302] * 3, True)])
def test_a_delivery_is_tried_three_times(ws, webhook, statuses, warns):
    webhook.respond = iter(statuses).__next__
    ws.job(prompt_rows(1), notify=webhook.table)
    assert ws.run().exit_code == 0
    assert [notice.path for notice in webhook.notices] == [f"/on_success/{WEBHOOK_TOKEN}"] * 3
    assert len(ws.observer.warnings) == warns and WEBHOOK_TOKEN not in str(ws.observer.warnings)


def test_a_server_that_never_answers_or_is_gone_only_gives_a_warning(ws, webhook, monkeypatch):
    monkeypatch.setattr("bulkgen.commands.unattended.webhooks.TIMEOUT_S", 0.05)
    released = threading.Event()
    webhook.respond = lambda: released.wait() and 200
    ws.job(prompt_rows(1))
    ws.run(notify=webhook.table)
    released.set()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ws.run(notify={"on_success": f"http://127.0.0.1:{closed.getsockname()[1]}/{WEBHOOK_TOKEN}"})
    late, refused = ws.observer.warnings
    assert "in time" in late and "refused" in refused and WEBHOOK_TOKEN not in late + refused


def test_a_login_and_a_proxy_are_used(ws, webhook, monkeypatch):
    ws.job(prompt_rows(1))
    ws.run(notify={"on_success": webhook.url.replace("//", "//ann:p%40ss@") + "/été?a=%20"})
    notice = webhook.notices.pop()
    assert notice.path == "/%C3%A9t%C3%A9?a=%20"
    assert notice.headers["Authorization"] == f"Basic {b64encode(b'ann:p@ss').decode()}"
    monkeypatch.setenv("HTTP_PROXY", webhook.url)
    ws.run(notify=webhook.table)
    assert webhook.notices.pop().path == webhook.table["on_success"]
