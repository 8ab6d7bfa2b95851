"""The manual names everything that a user can type or read, and its links work."""

import dataclasses
import re
import tomllib

import pytest
from workspace import ROOT

import bulkgen
from bulkgen import results
from bulkgen.cli.commands import bulkgen as group
from bulkgen.cli.options import HELP_SECTIONS
from bulkgen.config.documents import read_job_file
from bulkgen.config.settings import CHAT_FIELDS, SETTINGS
from bulkgen.output.parquet import LEDGER_SCHEMA, OPTIONAL_COLUMNS, OUTPUT_COLUMNS
from bulkgen.providers.profiles import PROFILES
from bulkgen.runtime import EXIT_CODE_BY_STOP_REASON

REFERENCE_PAGES = sorted(ROOT.glob("docs/reference/*.md"))
COMMAND_FLAGS = [
    param.opts[-1] for command in group.commands.values() for param in command.params if param.name not in SETTINGS
]


def list_fields(*classes):
    return [field.name for cls in classes for field in dataclasses.fields(cls) if field.repr]


JSON_FIELDS = list_fields(
    results.Summary,
    results.Status,
    results.PlanResult,
    results.RowDetails,
    results.RunInfo,
    results.ApplyResult,
    results.SheetProblem,
    results.UndoResult,
    results.Comparison,
    results.Candidate,
)
NAMES_BY_PAGE = {
    "commands.md": [
        *(f"bulkgen {name}" for name in group.commands),
        *JSON_FIELDS,
        *EXIT_CODE_BY_STOP_REASON,
    ],
    "python.md": [
        *bulkgen.__all__,
        *(name for name in vars(bulkgen.Job) if not name.startswith("_")),
        *list_fields(results.Preview, results.PreviewRow, results.Projection, results.PruneResult),
    ],
    "job-file.md": list(SETTINGS),
    "input.md": CHAT_FIELDS,
    "output.md": [*OUTPUT_COLUMNS.names, *OPTIONAL_COLUMNS.names, *LEDGER_SCHEMA.names],
    "providers.md": [
        text for profile in PROFILES.values() for text in (profile.name, profile.base_url, profile.key_env) if text
    ],
}


@pytest.mark.parametrize("page", NAMES_BY_PAGE)
def test_a_page_mentions_every_name_that_it_covers(page):
    text = (ROOT / "docs/reference" / page).read_text()
    assert [name for name in NAMES_BY_PAGE[page] if not re.search(rf"`(await )?{re.escape(name)}[` (]", text)] == []


def test_the_reference_mentions_every_flag_of_a_command():
    words = {word for page in REFERENCE_PAGES for word in re.findall(r"[\w-]+", page.read_text())}
    assert {flag for flag in COMMAND_FLAGS if flag.startswith("-")} - words == set()


def test_every_toml_example_is_a_valid_part_of_a_job_file(tmp_path):
    job_file = tmp_path / "job.toml"
    for page in REFERENCE_PAGES:
        for example in re.findall(r"^```toml\n(.*?)^```", page.read_text(), re.M | re.S):
            job_file.write_text(example)
            read_job_file(job_file)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


def test_every_link_has_a_target():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken, "\n".join(broken)


def test_the_changelog_starts_with_the_current_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == version


def test_the_paths_and_names_in_the_architecture_page_exist():
    text = (ROOT / "docs/architecture.md").read_text().partition("## Development commands")[0]
    quoted = re.findall(r"`([\w./]+)`", text)
    paths = [name for name in quoted if name.endswith((".py", ".sql", "/"))]
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "bulkgen" / path).exists())] == []

    source_words = {word for file in ROOT.glob("bulkgen/**/*.py") for word in re.findall(r"\w+", file.read_text())}
    names = [part for name in quoted if name not in paths for part in name.split(".")]
    assert [name for name in names if name not in source_words] == []


def test_help_gives_each_setting_a_subject_and_each_command_an_example(ws):
    assert set(SETTINGS) <= set(" ".join(HELP_SECTIONS.values()).split())
    assert all(f"bulkgen {name}" in command.epilog for name, command in group.commands.items())
    assert re.search(r"\nMoney:\n +--budget USD +Maximum to spend", ws.cli("run", "--help").stdout)
