"""Installed outside the checkout, with its libraries taken from this environment."""

import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from workspace import ROOT, prompt_rows

# The build leaves out the files that .gitignore matches.
PARTS = ["pyproject.toml", "README.md", "LICENSE", ".gitignore"]


def call(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def list_package_files(folder):
    paths = (path for path in (folder / "bulkgen").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in paths}


def test_the_wheel_has_every_file_of_the_package_and_the_version_of_the_changelog(tmp_path):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check", "-o", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == list_package_files(ROOT)
    assert wheel.name.split("-")[1] == re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_a_job_and_writes_every_page(ws, tmp_path_factory, way):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    shutil.copytree(ROOT / "bulkgen", source / "bulkgen", ignore=shutil.ignore_patterns("__pycache__"))
    for name in PARTS:
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check", source)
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
    call(sys.executable, "-m", "pip", "install", *offline, "--no-compile", "--target", target, wanted)
    shutil.rmtree(source)
    ws.job(prompt_rows(2), provider="openai")
    # With -S the development install's path file is not read, so only the installed copy can be imported.
    environment = {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}", "OPENAI_API_KEY": "none"}
    pages = ("report job.toml", "review job.toml review.html", "compare job.toml --model A --model B")
    for line in ("run job.toml", *pages):
        call(sys.executable, "-S", target / "bin/bulkgen", *line.split(), cwd=ws.folder, env=environment)
    assert "Complete: 2 rows" in (ws.folder / "out.html").read_text() and (target / "bulkgen/py.typed").exists()
    assert all("</html>" in (ws.folder / name).read_text() for name in ("review.html", "compare.html"))
