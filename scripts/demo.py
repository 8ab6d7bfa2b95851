"""Run a few rows of the catalogue job on a small local model. No API key is needed."""

import argparse
import csv
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import huggingface_hub.utils
import local_model
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parent.parent
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FALLBACK_MODEL = "openai-community/gpt2"
DOWNLOAD_SIZES = {DEFAULT_MODEL: "730 MB", FALLBACK_MODEL: "550 MB"}
ROWS = 5


def download(model: str) -> None:
    if not local_model.is_downloaded(model):
        print(f"Downloading {model} ({DOWNLOAD_SIZES[model]}) into {local_model.CACHE}.", flush=True)
        local_model.download(model)


def choose_model() -> str:
    """Download the default model, or the fallback if that fails, and return the name of the one that is ready."""
    try:
        download(DEFAULT_MODEL)
    except local_model.DownloadError as error:
        print(f"{DEFAULT_MODEL} could not be downloaded ({error.reason}), so the demo will use gpt2.", flush=True)
    else:
        return DEFAULT_MODEL
    try:
        download(FALLBACK_MODEL)
    except local_model.DownloadError as error:
        raise local_model.SetupError(explain_missing_model(error.reason)) from error
    return FALLBACK_MODEL


def explain_missing_model(reason: str) -> str:
    return (
        f"gpt2 could not be downloaded either ({reason}), so the demo has no model to run.\n"
        "You can do one of these things:\n"
        "  - Check your connection to Hugging Face, or set HF_ENDPOINT to a mirror, and run `make demo` again.\n"
        f"  - Copy {', '.join(local_model.MODEL_FILES)} from another machine into\n"
        f"    {local_model.model_folder(DEFAULT_MODEL)}, and run `make demo` again.\n"
        "  - Run the job on an OpenAI-compatible server that you already have:\n"
        f"    .venv/bin/bulkgen run jobs/catalogue.toml --limit {ROWS} --provider llamacpp --base-url URL --model NAME"
    )


def choose_server(use_pip: bool) -> local_model.Server:
    """Return llama.cpp if it is installed or can be installed, and transformers otherwise."""
    if use_pip:
        return local_model.Transformers()
    llama_cpp = local_model.LlamaCpp()
    if llama_cpp.is_available():
        return llama_cpp
    print("Neither llama-server nor conda is installed, so the demo will serve the model with transformers.")
    return local_model.Transformers()


def run_job(model: str, base_url: str, output: Path) -> int:
    """Answer the next rows, write those that fail a check to a sheet, and return the exit code."""
    arguments = ["run", "jobs/catalogue.toml", "-o", str(output), "--limit", str(ROWS)]
    arguments += ["--provider", "llamacpp", "--base-url", base_url, "--model", model]
    # A small model often does not know when to stop.
    arguments += ["--max-tokens", "80", "--allow-truncated"]
    # It seldom manages a repair either, so a text that fails a check goes straight to an editor.
    arguments += ["--repairs", "0", "--review", "flagged"]
    return run_bulkgen(arguments) or run_bulkgen(["review", str(output), str(sheet_path(output))])


def sheet_path(output: Path) -> Path:
    return output.with_suffix(".csv")


def run_bulkgen(arguments: list[str]) -> int:
    """Show a bulkgen command, run it and return its exit code."""
    print(f"\n$ bulkgen {shlex.join(arguments)}", flush=True)
    with subprocess.Popen([sys.executable, "-m", "bulkgen", *arguments], cwd=ROOT) as process:
        while True:
            try:
                return process.wait()
            except KeyboardInterrupt:
                continue  # Ctrl-C reaches bulkgen too, and it needs the server until it has saved its answers.
            except SystemExit:
                process.terminate()
                raise


def printable(text: str) -> str:
    """Put the text on one line, without the control characters that a terminal would act on."""
    return "".join(character for character in " ".join(text.split()) if character.isprintable())


def print_indented(text: str, prefix: str = "  ") -> None:
    print(textwrap.fill(printable(text), 78, initial_indent=prefix, subsequent_indent=" " * len(prefix)))


def read_problems(output: Path) -> dict[str, str]:
    """Return what the checks found in each flagged row."""
    with (ROOT / sheet_path(output)).open(encoding="utf-8-sig", newline="") as sheet:
        return {line["id"]: line["problems"] for line in csv.DictReader(sheet)}


def show_answers(model: str, output: Path) -> None:
    rows = pq.read_table(ROOT / output).to_pylist()
    shown = [row for row in rows if row["status"] in ("ok", "waiting")][-ROWS:]
    problems = read_problems(output)
    for row in shown:
        print(f"\n{row['id']}  {row['name']}  ({'published' if row['status'] == 'ok' else 'held for an editor'})")
        print_indented(row["content"] or row["draft"])
        for problem in problems.get(row["id"], "").splitlines():
            print_indented(problem, "  ! ")
    caught = sum(row["id"] in problems for row in shown)
    print(f"\nThe checks in jobs/catalogue.toml caught {caught} of these {len(shown)} texts.")
    print(f"The answers are in {output}.")
    if problems:
        print(f"An editor can correct or approve the texts that were caught in {sheet_path(output)}.")
    if model == FALLBACK_MODEL:
        print("gpt2 was not trained to follow instructions, so its answers show only that the job runs.")
    else:
        print("A model this small also invents facts that no rule can catch. Those need a [judge] or an editor.")
    if any(row["status"] == "pending" for row in rows):
        print(f"If you run the demo again, bulkgen keeps these answers and sends the next {ROWS} products.")


def run_demo(use_pip: bool) -> int:
    model = choose_model()
    server = choose_server(use_pip)
    if server.find_program() is None:
        print(f"Installing {server.description} into {local_model.CACHE}.", flush=True)
        local_model.install(server)
    # Each model has its own output, because a change of model would make the earlier answers stale.
    output = Path("out") / f"demo-{model.split('/')[-1]}.parquet"
    print("Starting the model server on 127.0.0.1.", flush=True)
    with local_model.serve(model, server) as base_url:
        exit_code = run_job(model, base_url, output)
    if exit_code == 0:
        show_answers(model, output)
    return exit_code


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pip", action="store_true", help="serve the model with transformers instead of llama.cpp")
    options = parser.parse_args(arguments)
    try:
        return run_demo(options.pip)
    except local_model.SetupError as error:
        print(f"\n{error}", file=sys.stderr)
    except OSError as error:
        print(f"\nThe demo could not use a file or start a program: {error}", file=sys.stderr)
        print(f"It needs about 2 GB in {local_model.CACHE}. Set XDG_CACHE_HOME to use another folder.", file=sys.stderr)
    except KeyboardInterrupt:
        print("\nThe demo was interrupted. Run it again to continue.", file=sys.stderr)
        return 130
    return 1


if __name__ == "__main__":
    # The demo explains a failed download itself, and progress bars are of no use in a log.
    huggingface_hub.utils.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
    # Exiting through an exception stops the model server, which would otherwise be left running.
    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
