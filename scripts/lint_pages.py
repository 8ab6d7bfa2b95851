"""Lint the scripts of the HTML pages with `deno lint`.

A page joins its scripts into one, so they share their names. Each page's scripts are therefore linted as one file, and
a finding is reported at its line in the source file.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from deno import find_deno_bin

PAGES = Path(__file__).parent.parent / "bulkgen" / "output" / "pages"
ADDED_RULES = ["no-undef", "no-redeclare", "eqeqeq", "no-eval", "no-console", "no-throw-literal"]
# These rules are about code that Deno runs.
OMITTED_RULES = ["no-window", "no-window-prefix"]
# Deno knows only the browser's names that it has itself. The layout defines PAGE.
GLOBALS = [
    "PAGE",
    "CSS",
    "Option",
    "ResizeObserver",
    "document",
    "getComputedStyle",
    "getSelection",
    "history",
    "innerHeight",
    "requestAnimationFrame",
    "scrollBy",
    "scrollTo",
    "scrollY",
    "window",
]
PARSES_HTML = re.compile(r"\b(innerHTML|outerHTML|insertAdjacentHTML|setHTMLUnsafe|DOMParser|document\.write)\b")


def list_scripts(template: Path) -> list[str]:
    return re.findall(r'"(\w+\.js)"', template.read_text("utf-8"))


def lint_scripts(files: list[Path]) -> list[tuple[str, str, str]]:
    """Return the place, rule and message of each finding in these scripts, which run as one."""
    places = []
    lines = []
    findings = []
    for file in files:
        for number, line in enumerate(file.read_text("utf-8").splitlines(), 1):
            places.append(f"{file.name}:{number}")
            lines.append(line)
            if PARSES_HTML.search(line):
                findings.append((places[-1], "no-html", "A row's text must never be parsed as HTML"))
    rules = [f"--rules-include={','.join(ADDED_RULES)}", f"--rules-exclude={','.join(OMITTED_RULES)}"]
    result = subprocess.run(
        [find_deno_bin(), "lint", "--no-config", "--json", "--ext=js", *rules, "-"],
        input="\n".join(lines),
        stdout=subprocess.PIPE,
        encoding="utf-8",
        env={**os.environ, "DENO_NO_UPDATE_CHECK": "1"},
    )
    report = json.loads(result.stdout)
    findings += [(files[-1].name, "syntax", error["message"]) for error in report["errors"]]
    for found in report["diagnostics"]:
        if found["code"] == "no-undef" and found["message"].split()[0] in GLOBALS:
            continue
        findings.append((places[found["range"]["start"]["line"] - 1], found["code"], found["message"]))
    return findings


def lint_pages(folder: Path) -> list[str]:
    """Return what is wrong with the scripts of the pages in this folder."""
    layout = folder / "layout.html"
    shared = list_scripts(layout)
    pages = [
        scripts for template in folder.glob("*.html") if template != layout and (scripts := list_scripts(template))
    ]
    findings = [lint_scripts([folder / name for name in shared + scripts]) for scripts in pages]
    problems = []
    for finding in dict.fromkeys(finding for found in findings for finding in found):
        place, rule, message = finding
        # A shared function is in use if any page calls it.
        if rule == "no-unused-vars" and place.split(":")[0] in shared and not all(finding in f for f in findings):
            continue
        problems.append(f"{place}: {message} ({rule})")
    unused = {file.name for file in folder.glob("*.js")}.difference(shared, *pages)
    return problems + [f"{name}: No page includes this script" for name in sorted(unused)]


if __name__ == "__main__":
    sys.exit("\n".join(lint_pages(PAGES)) or None)
