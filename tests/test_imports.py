"""A job loads only the modules of the features that it uses."""

import re
import subprocess
import sys

from workspace import prompt_rows

OPTIONAL_LIBRARIES = {"aiolimiter", "jinja2", "jsonschema_rs", "obstore", "openpyxl", "rapidfuzz", "ray", "regex"}
FEATURE_MODULE = re.compile(r"\.(checks|rules|pages)\b|judg|step|joined|pack|escalat|publish|notify|webhook|review")
# The first two find out whether a job has steps or `[notify]`. The third is idle without a judge.
ALWAYS_LOADED = {"bulkgen.config.steps", "bulkgen.config.notify", "bulkgen.send.judge_trial"}
PROGRAM = """
import atexit, pathlib, sys
from bulkgen.cli.main import main
atexit.register(lambda: pathlib.Path("modules.txt").write_text(" ".join(sys.modules)))
main()
"""


def test_a_plain_job_loads_no_module_of_another_feature(ws):
    ws.job(prompt_rows(1))
    subprocess.run([sys.executable, "-c", PROGRAM, "run", "job.toml"], cwd=ws.folder, capture_output=True, check=True)
    assert ws.column("status") == ["ok"]
    modules = set((ws.folder / "modules.txt").read_text().split())
    assert not modules & OPTIONAL_LIBRARIES
    assert {name for name in modules if name.startswith("bulkgen.") and FEATURE_MODULE.search(name)} == ALWAYS_LOADED


def test_help_loads_no_module_for_jobs_or_their_results(ws):
    subprocess.run([sys.executable, "-c", PROGRAM, "--help"], cwd=ws.folder, capture_output=True, check=True)
    modules = set((ws.folder / "modules.txt").read_text().split())
    assert "bulkgen.cli.commands" in modules
    assert not modules & {"aiohttp", "pyarrow", "bulkgen.api", "bulkgen.cli.progress", "bulkgen.results"}
