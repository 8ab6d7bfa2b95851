"""The commands in the guides work when they are pasted."""

import json
import os
import re
import subprocess

import openpyxl
from workspace import COMMAND, ROOT


def test_the_commands_in_the_nightly_guide_work(ws, provider, numbered, webhook):
    guide = (ROOT / "docs/guides/nightly-catalogue.md").read_text()
    job, preview, first_run, second_run, notify, old_export, save_variables, history = re.findall(
        r"```sh\n(.*?)```", guide, re.S
    )
    ws.write("shop/shop.csv", (ROOT / "sample_data/shop.csv").read_bytes())
    bare = {"HOME": str(ws.folder), "PATH": "/usr/bin:/bin"}
    exported = os.environ | bare | {"PATH": f"{COMMAND.parent}:{bare['PATH']}"}
    exported |= {"HEARTBEAT_URL": webhook.table["on_success"], "CHAT_WEBHOOK_URL": webhook.table["on_failure"]}

    def shell(script, folder=ws.folder / "shop", environment=exported):
        process = subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout + process.stderr

    shell(job)
    ws.write("shop/shop.toml", f'base_url = "{provider.url}"\n{(ws.folder / "shop/shop.toml").read_text()}')
    shell(preview + first_run)
    assert ws.table("shop/import.csv") == [] and (ws.folder / "shop/review.html").exists()

    workbook = openpyxl.load_workbook(ws.open_job("shop/shop.toml").review("sheet.xlsx"))
    workbook.active["D2"] = "Waxed & warm."
    workbook.active["E3"] = "reject"
    workbook.save(ws.folder / "shop/decisions/sheet.xlsx")
    shell(second_run)
    assert [row["Body (HTML)"] for row in ws.table("shop/import.csv")] == ["<p>Waxed &amp; warm.</p>", "", ""]

    assert "exit code 2" in shell(notify + old_export + save_variables)
    assert webhook.take("on_failure") == json.loads(re.search(r"```json\n(.*?)```", guide, re.S)[1])
    crontab_command = re.search(r"```crontab\n(?:\S+ ){5}(.*)", guide)[1]
    assert shell(crontab_command, ws.folder, bare) == "" and webhook.take("on_success")["ok"] == 1
    assert "1 answer withdrawn" in shell(history) and len(provider.requests) == 7
