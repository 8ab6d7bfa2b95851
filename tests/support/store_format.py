"""Write the fixtures of the current stored format into tests/formats. This needs Chromium.

    python tests/support/store_format.py            adds the files that are missing
    python tests/support/store_format.py --renew    replaces all of them

Renew a format only until it is released. After that its files stand for what users have, and never change.
"""

import argparse
import gzip
import io
import json
import os
import shutil
import tarfile
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from unittest import mock

from batches import MockBatchProvider
from buckets import Bucket, run_moto, try_request
from provider import API_KEY, MockProvider
from stored import BUCKET, FORMATS, MADE_UP_FOLDER, URL_PLACEHOLDER, answer_with_failures, as_plain_json, start_provider
from stored_features import SCENARIOS, make_bucket
from stored_layout import describe_layout
from workspace import Workspace

from bulkgen.config.invocation import record_invocation
from bulkgen.records import JOURNAL_FORMAT, OUTPUT_FORMAT


def record_made_up_folder(target, options, folder):
    return record_invocation(target, options, Path(MADE_UP_FOLDER))


def hide_folder(path, folder):
    return str(path).replace(str(folder), MADE_UP_FOLDER)


def store_small_job(target):
    """Leave a row in each state: answered, refused, skipped, between two turns, and stale."""
    with tempfile.TemporaryDirectory() as folder:
        ws = Workspace(Path(folder), MockProvider())
        shutil.copytree(FORMATS / "job", folder, dirs_exist_ok=True)
        ws.provider.script = answer_with_failures
        feed = (ws.folder / "plants.csv").read_bytes()
        for version_of_feed in (feed.replace(b"Full sun", b"Sun"), feed):
            ws.write("plants.csv", version_of_feed)
            ws.run(base_url=ws.provider.url, attempts=1)
        shutil.copy(ws.folder / "out.parquet", target)
        stored = (ws.folder / "out.parquet.journal").read_bytes()
        (target / "journal.gz").write_bytes(gzip.compress(stored, mtime=0))


def read_reports(ws):
    """Return what `status`, `runs`, `show` and the ledger say about a job, as plain JSON values."""
    ids = list(dict.fromkeys(ws.column("id")))
    status = ws.json("status", "job.toml")
    for report in (status, *status.get("steps", {}).values()):
        report.pop("output", None)
    reports = {
        "status": status,
        "runs": ws.json("runs", "job.toml"),
        "show": {row_id: ws.json("show", "job.toml", row_id) for row_id in ids[:3]},
        "ledger": ws.ledger(),
    }
    (ws.folder / "ledger.parquet").unlink()
    return as_plain_json(reports)


def store_scenario(scenario, make_job, archive):
    with tempfile.TemporaryDirectory() as folder:
        provider = start_provider(scenario)
        ws = Workspace(Path(folder), provider)
        recorded = {"made_at": time.time(), "url": provider.url, "options": {}, "batches": [], "files": {}}
        recorded |= make_job(ws) or {}
        recorded |= read_reports(ws)
        if isinstance(provider, MockBatchProvider):
            recorded["batches"] = [asdict(batch) for batch in provider.batches.values() if not batch.ending]
            recorded["files"] = {key: [name, data.decode()] for key, (name, data) in provider.files.items()}
        provider.stop()
        ws.write("recorded.json", json.dumps(recorded, indent=1))
        ws.write("job.toml", (ws.folder / "job.toml").read_text().replace(provider.url, URL_PLACEHOLDER))
        write_archive(ws.folder, archive)


def write_archive(folder, archive):
    """Pack the files of a folder, without their owners and times."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path in sorted(
            path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".lock", ".pyc")
        ):
            content = path.read_bytes()
            assert str(folder).encode() not in content, f"{path.name} names the folder that it was made in."
            member = tarfile.TarInfo(path.relative_to(folder).as_posix())
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    archive.write_bytes(gzip.compress(buffer.getvalue(), mtime=0))


def store_bucket(archive):
    """Pack the objects of a job on S3, and its job file."""
    with tempfile.TemporaryDirectory() as folder, run_moto() as endpoint:
        settings = {"ENDPOINT_URL": endpoint, "METADATA_ENDPOINT": endpoint, "REGION": "us-east-1"}
        settings |= {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
        os.environ.update({f"AWS_{name}": value for name, value in settings.items()})
        assert try_request("PUT", f"{endpoint}/{BUCKET}")
        bucket = Bucket(BUCKET)
        ws = Workspace(Path(folder, "machine"), MockProvider())
        # An output on S3 names its journal by an absolute path.
        with mock.patch("bulkgen.output.writer.relative_to_output", lambda path, _: hide_folder(path, ws.folder)):
            make_bucket(ws, bucket)
        ws.provider.stop()
        stored = Workspace(Path(folder, "stored"), ws.provider)
        for key in ("in.jsonl", "out.parquet", "out.parquet.journal.zst"):
            stored.write(key, bucket.read(key))
        stored.write("job.toml", (ws.folder / "job.toml").read_text().replace(ws.provider.url, URL_PLACEHOLDER))
        write_archive(stored.folder, archive)


def hide_real_accounts():
    """Make sure that no real key, credential or proxy is used."""
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_API_KEY")) or name.startswith("AWS_"):
            del os.environ[name]
    for provider in ("SYNTIC", "OPENAI", "ANTHROPIC"):
        os.environ[f"{provider}_API_KEY"] = API_KEY
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        os.environ[name] = f"{os.devnull}/absent"


@mock.patch("bulkgen.config.load.record_invocation", record_made_up_folder)
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--renew", action="store_true", help="replace the files of a format that is not released yet")
    target = FORMATS / str(max(JOURNAL_FORMAT, OUTPUT_FORMAT))
    if parser.parse_args().renew:
        shutil.rmtree(target, ignore_errors=True)
    target.mkdir(exist_ok=True)
    hide_real_accounts()
    if not (target / "layout.json").exists():
        (target / "layout.json").write_text(json.dumps(describe_layout(), indent=1) + "\n")
    if not (target / "journal.gz").exists():
        store_small_job(target)
    for scenario, make_job in SCENARIOS.items():
        if not (archive := target / f"{scenario}.tar.gz").exists():
            store_scenario(scenario, make_job, archive)
    if not (archive := target / "bucket.tgz").exists():
        store_bucket(archive)


if __name__ == "__main__":
    main()
