"""Installed outside the checkout, with its libraries taken from this environment."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from workspace import ROOT, prompt_rows

PARTS = ["pyproject.toml", "README.md", "LICENSE"]


def call(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_a_job_and_writes_every_page(ws, tmp_path_factory, way):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    shutil.copytree(ROOT / "bulkgen", source / "bulkgen", ignore=shutil.ignore_patterns("__pycache__"))
    for name in PARTS:
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
        (wanted,) = source.glob("dist/*.whl")
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=t@example.com", "commit", "-m."],
        ):
            call("git", *arguments, cwd=source)
        wanted = f"git+{source.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    call(sys.executable, "-m", "pip", "install", *offline, "--target", target, wanted)
    shutil.rmtree(source)
    ws.job(prompt_rows(2), provider="openai")
    # With -S the development install's path file is not read, so only the installed copy can be imported.
    environment = {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}", "OPENAI_API_KEY": "none"}
    pages = ("report job.toml", "review job.toml review.html", "compare job.toml --model A --model B")
    for line in ("run job.toml", *pages):
        call(sys.executable, "-S", target / "bin/bulkgen", *line.split(), cwd=ws.folder, env=environment)
    assert "Complete: 2 rows" in (ws.folder / "out.html").read_text() and (target / "bulkgen/py.typed").exists()
    assert all("</html>" in (ws.folder / name).read_text() for name in ("review.html", "compare.html"))
