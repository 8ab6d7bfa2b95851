"""The manual names everything that a user can type or read, and its guide works."""

import dataclasses
import os
import re
import shutil
import subprocess

import openpyxl
import pytest
from workspace import COMMAND, ROOT

import bulkgen
from bulkgen.cli.commands import bulkgen as group
from bulkgen.cli.help import SUBJECTS
from bulkgen.commands.apply import Problem
from bulkgen.commands.plan import PlanResult
from bulkgen.commands.runs import RunLine
from bulkgen.commands.show import Shown
from bulkgen.config.settings import CHAT_FIELDS, SETTINGS
from bulkgen.output.parquet import COLUMNS, LEDGER, OPTIONAL_COLUMNS
from bulkgen.providers.profiles import PROFILES
from bulkgen.runtime import EXIT_BY_STOP

OWN_FLAGS = [
    flag for each in group.commands.values() for p in each.params if p.name not in SETTINGS for flag in p.opts[-1:]
]
JSON_FIELDS = [
    field.name
    for shape in (bulkgen.Summary, PlanResult, Shown, RunLine, Problem)
    for field in dataclasses.fields(shape)
]
NAMED_IN = {
    "commands.md": [
        *(f"bulkgen {name}" for name in group.commands),
        *(flag for flag in OWN_FLAGS if flag.startswith("-")),
        *JSON_FIELDS,
        *EXIT_BY_STOP,
    ],
    "python.md": bulkgen.__all__,
    "job.md": list(SETTINGS),
    "input.md": CHAT_FIELDS,
    "output.md": [*COLUMNS.names, *OPTIONAL_COLUMNS.names, *LEDGER.names],
    "providers.md": [text for each in PROFILES.values() for text in (each.name, each.base_url, each.key_env) if text],
}


@pytest.mark.parametrize("page", NAMED_IN)
def test_nothing_is_missing(page):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in NAMED_IN[page] if not re.search(rf"`(await )?{re.escape(name)}[` (]", text)] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                anchors = [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]
                assert anchor in anchors, (page.name, anchor)


def test_the_nightly_guide(ws, provider, numbered):
    job, run, review, apply, cron, look_back = re.findall(
        r"```sh\n(.*?)```", (ROOT / "docs/nightly.md").read_text(), re.S
    )
    shutil.copy(ROOT / "sample_data/shop.csv", ws.folder)
    environment = os.environ | {"PATH": f"{COMMAND.parent}{os.pathsep}{os.environ['PATH']}"}

    def shell(script):
        done = subprocess.run(["sh", "-ec", script], cwd=ws.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    shell(job)
    ws.write("shop.toml", f'base_url = "{provider.url}"\n{(ws.folder / "shop.toml").read_text()}')
    shell(run + review)
    book = openpyxl.load_workbook(ws.folder / "sheet.xlsx")
    book.active["D2"], book.active["E3"] = "Waxed & warm.", "reject"
    book.save(ws.folder / "sheet.xlsx")
    shell(apply)
    assert [row["Body (HTML)"] for row in ws.table("import.csv")] == ["<p>Waxed &amp; warm.</p>", "", ""]
    shell("bulkgen fill shop.toml next.csv && mv next.csv shop.csv && mkdir decisions && mv sheet.xlsx decisions")
    assert shell(cron) == "" and ws.table("import.csv") == [] and len(provider.seen) == 7
    assert "1 answer withdrawn" in shell(look_back)


def test_help_gives_each_setting_a_subject_and_each_command_an_example(ws):
    assert set(SETTINGS) <= set(" ".join(SUBJECTS.values()).split())
    assert all(f"bulkgen {name}" in command.epilog for name, command in group.commands.items())
    assert re.search(r"\nMoney:\n +--budget USD +Most to spend", ws.cli("run", "--help").stdout)
