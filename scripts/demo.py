"""Runs a few rows of the catalogue job against a small model on this machine. It needs no key."""

import argparse
import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import local_model
import pyarrow.parquet as pq

from bulkgen.views.terminal import harmless

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
OUTPUT = Path("out/demo.parquet")
ROWS = 5


def announce(pip_only: bool) -> None:
    needed = []
    if pip_only and not local_model.PIP_SERVER.exists():
        needed.append("transformers and PyTorch, with pip: 1 GB, or several where PyTorch brings CUDA")
    if not pip_only and not local_model.installed_llama_server():
        needed.append("llama.cpp, from conda-forge: about 1 GB on disk")
    if not (local_model.model_folder(MODEL) / "complete").exists():
        needed.append(f"the model {MODEL}, from huggingface.co: 730 MB")
    if needed:
        print(f"The demo will download, once, into {local_model.CACHE}:", *needed, sep="\n  - ", flush=True)


def show_answers() -> None:
    answered = [row for row in pq.read_table(OUTPUT).to_pylist() if row["status"] == "ok"]
    for row in answered[-ROWS:]:
        print(f"\n{row['id']}  {row['name']}")
        print(textwrap.fill(harmless(row["content"]), 78, initial_indent="  ", subsequent_indent="  "))
    print(f"\nThe answers are in {OUTPUT}. A model this small invents facts.")
    print(f"Run `make demo` again: it keeps these and goes on with the next {ROWS}.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pip", action="store_true", help="serve with transformers, even if llama.cpp can be had")
    pip_only = parser.parse_args().pip or not local_model.can_get_llama_cpp()
    os.chdir(Path(__file__).resolve().parent.parent)
    announce(pip_only)
    print("Starting the model server on 127.0.0.1…", flush=True)
    with local_model.serving(MODEL, pip_only=pip_only) as url:
        model = str(local_model.model_folder(MODEL)) if pip_only else MODEL
        arguments = ["run", "jobs/catalogue.toml", "-o", str(OUTPUT), "--limit", str(ROWS)]
        arguments += ["--provider", "llamacpp", "--base-url", url, "--model", model]
        arguments += ["--max-tokens", "120", "--allow-truncated"]  # a small model may not know when to stop
        print(f"\n$ bulkgen {shlex.join(arguments)}", flush=True)
        code = subprocess.call([Path(sys.executable).with_name("bulkgen"), *arguments])
    if code == 0:
        show_answers()
    return code


if __name__ == "__main__":
    sys.exit(main())
