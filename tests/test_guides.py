"""The README and the guides work when they are pasted, and print what they show.

The language of a code block says what the tests do with it:

    sh, python   It is run, and must succeed. The blocks of a page share a folder and their variables.
    crontab      Its command is run as cron would run it, with almost no environment.
    text         It must equal what the block before it printed, apart from times.
    any other    It is not run. `bash` is for commands that install something or need a real service.

After a message has changed, `UPDATE_GUIDES=1 pytest tests/test_guides.py` writes the new output into the pages.
"""

import contextlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from provider import API_KEY, MockAnswer
from workspace import ROOT

from bulkgen.providers.profiles import PROFILES

CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.S | re.M)
TIME = re.compile(r"\d{4}-\d\d(-\d\d)?([ T][\d:]+)?|\b\d[\d,.]* (ms|s|min|h|days)\b")
IS_UPDATING = bool(os.environ.get("UPDATE_GUIDES"))
END_OF_BLOCK = "--- end of block ---\n"

# This is the real command, except that OpenAI is at the mock's address and no other provider exists.
COMMAND_SCRIPT = """#!{python}
import sys

sys.path.insert(0, {root!r})
from bulkgen.cli.main import main
from bulkgen.providers.profiles import PROFILES

openai = PROFILES["openai"]._replace(base_url={url!r})
PROFILES.clear()
PROFILES["openai"] = openai
main()
"""

# The mock gives the first answer whose key is in the request's last message.
ANSWERS = {
    "capital of Peru": "Lima",
    "into French": "Bonjour",
    "17 times 3": "51",
    "largest planet": "Jupiter",
    "Too plain": "Pour gently on seedlings with this galvanised steel can and its brass rose.",
    "Potting apron": "A waxed cotton apron with three front pockets.",
    "Rose gloves": "Goatskin gloves with a long cuff that keeps thorns out.",
    "Watering can": "A steel watering can with a brass rose.",
    "Hand trowel": "A trowel with a stainless steel blade and an ash handle.",
    "Lisbon": "Ride tram 28 up to the Alfama.",
    "Kyoto": "Walk through the gates of Fushimi Inari.",
    "Oaxaca": "Visit the ruins of Monte Alban.",
    "Tallinn": "Climb Toompea for a view of the old town.",
}
TOPIC_BY_WORD = {"parcel": "delivery", "ship": "delivery", "card": "payment", "invoice": "payment", "back": "refund"}


def choose_topic(message):
    return {"topic": next((topic for word, topic in TOPIC_BY_WORD.items() if word in message), "advice")}


def answer_like_openai(request):
    reply = choose_answer(request)
    # By default the mock sends this header, which only Syntic has.
    reply.headers["x-syntic-billing-source"] = ""
    return reply


def choose_answer(request):
    if "response_format" in request.body:
        if not request.prompt.startswith("{"):
            return MockAnswer(json.dumps(choose_topic(request.prompt)))
        items = json.loads(request.prompt)["items"]
        answers = [{"id": item["id"], "answer": choose_topic(item["prompt"])} for item in items]
        return MockAnswer(json.dumps({"items": answers}))
    text = next(text for key, text in ANSWERS.items() if key in request.messages[-1]["content"])
    if request.body.get("max_completion_tokens") == 5:
        return MockAnswer(text[:14], finish_reason="length")
    return MockAnswer(text)


class Reader:
    """Follows a page in an empty home folder, against the mock provider and the mock webhook."""

    def __init__(self, ws, webhook):
        self.home = ws.folder
        script = COMMAND_SCRIPT.format(python=sys.executable, root=str(ROOT), url=ws.provider.url)
        ws.write("bin/bulkgen", script).chmod(0o755)
        self.placeholders = {
            "sk-...": API_KEY,
            "http://localhost:8000/v1": ws.provider.url,
            "https://heartbeat.example.com/...": webhook.table["on_success"],
            "https://chat.example.com/...": webhook.table["on_failure"],
        }

    def follow(self, name):
        """Run a page, compare its `text` blocks with what was printed, and return its last block of each language."""
        page = ROOT / name
        source = page.read_text()
        blocks = list(CODE_BLOCK.finditer(source))
        outputs = {
            "sh": iter(self._run_shell([self._fill_in(block[2]) for block in blocks if block[1] == "sh"])),
            "python": self._run_cells([self._fill_in(block[2]) for block in blocks if block[1] == "python"]),
        }
        updated = ""
        position = 0
        printed = ""
        for block in blocks:
            if block[1] in outputs:
                printed = next(outputs[block[1]]).replace(str(self.home), "/home/you")
            elif block[1] == "text" and (IS_UPDATING or without_times(block[2]) != without_times(printed)):
                updated += source[position : block.start(2)] + re.sub(r" +$", "", printed, flags=re.M)
                position = block.end(2)
        updated += source[position:]
        if IS_UPDATING:
            page.write_text(updated)
        else:
            assert source == updated, "If the new output is right, run this test with UPDATE_GUIDES=1."
        return {block[1]: block[2] for block in blocks}

    def run_script(self, script, path="/usr/bin:/bin"):
        environment = {"HOME": str(self.home), "PATH": path, "LANG": "C.UTF-8"}
        process = subprocess.run(
            ["sh", "-ec", f"exec 2>&1\n{script}"],
            cwd=self.home,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        assert process.returncode == 0, process.stdout
        return process.stdout

    def _fill_in(self, code):
        for placeholder, value in self.placeholders.items():
            code = code.replace(placeholder, value)
        assert not re.search(r"://(?!127\.0\.0\.1:)", code), "A test may only use the mocks' addresses."
        return code

    def _run_shell(self, scripts):
        separator = f"printf %s {shlex.quote(END_OF_BLOCK)}\n"
        path = f"{self.home / 'bin'}:{Path(sys.executable).parent}:/usr/bin:/bin"
        return self.run_script(separator.join(scripts), path).split(END_OF_BLOCK)

    def _run_cells(self, cells):
        variables = {"__name__": "__main__"}
        for cell in cells:
            with contextlib.chdir(self.home), contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(cell, variables)
            yield printed.getvalue()


def without_times(text):
    """Leave out the times and what depends on them, which is a run's pace and the widths of columns."""
    return [TIME.sub("TIME", line).split() for line in text.splitlines() if not line.startswith("Pace ")]


@pytest.fixture
def reader(ws, provider, webhook, monkeypatch):
    provider.script = answer_like_openai
    openai = PROFILES["openai"]._replace(base_url=provider.url)
    for name in list(PROFILES):
        monkeypatch.delitem(PROFILES, name)
    monkeypatch.setitem(PROFILES, "openai", openai)
    return Reader(ws, webhook)


def test_the_readme(reader, provider):
    reader.follow("README.md")
    assert len(provider.requests) == 3 + 2


def test_the_first_run(reader):
    reader.follow("docs/guides/first-run.md")


def test_the_nightly_catalogue(reader, webhook):
    last_blocks = reader.follow("docs/guides/nightly-catalogue.md")
    assert webhook.take("on_failure")["text"] == json.loads(last_blocks["json"])["text"]

    cron_command = last_blocks["crontab"].split(None, 5)[5]
    assert reader.run_script(cron_command) == ""
    assert webhook.take("on_success")["exit_code"] == 0


def test_labelling(reader):
    reader.follow("docs/guides/labelling.md")


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"]({page})" not in readme] == []
