"""What each version of the formats stored still opens, and nothing in it is paid for again.

The files under tests/formats never change. The tests name a stored field by its key or its position, and never by its
attribute, so that renaming an attribute without pinning its key makes them fail.
"""

import json
import re
import sqlite3
import time
import zipfile
from collections import defaultdict
from contextlib import closing
from hashlib import blake2b

import msgspec
import pyarrow.parquet as pq
import pytest
import zstandard
from judges import is_for_judge
from packed import list_row_prompts
from provider import API_KEY, MockAnswer, MockError, make_tool_call
from stored import (
    BUCKET,
    FORMATS,
    JOURNAL,
    NO_SHOUTING,
    STOCK_TOOL,
    TITLE_SCHEMA,
    answer_with_listing,
    answer_with_title,
    as_plain_json,
    named_rows,
    start_provider,
    unpack_archive,
    unpack_scenario,
    unpack_small_job,
)
from stored_features import answer_or_judge, answer_without_schema, refuse_large_batch
from stored_layout import describe_layout
from workspace import MODEL

from bulkgen.prompts.request import request_hash
from bulkgen.records import (
    JOURNAL_FORMAT,
    OUTPUT_FORMAT,
    Attempt,
    BatchLine,
    CopyHeader,
    FilledCell,
    JobState,
    JoinedManifest,
    Manifest,
    OldRowState,
    Problem,
    Request,
    RequestTemplate,
    RowState,
    Run,
    SentBatch,
)
from bulkgen.state.cell_hashes import hash_cell
from bulkgen.state.compression import Dictionaries
from bulkgen.state.journal_copy import HEADER_BYTES, HEADER_PREFIX

VERSIONS = sorted(path.name for path in FORMATS.glob("[0-9]*"))
ARCHIVES = sorted(f"{path.parent.name}/{path.name.removesuffix('.tar.gz')}" for path in FORMATS.glob("*/*.tar.gz"))
# The archives of a format are written when it is released, because it may gain fields until then.
IS_CURRENT_FORMAT_STORED = max(JOURNAL_FORMAT, OUTPUT_FORMAT) == max(map(int, VERSIONS))
UNFINISHED_SCENARIOS = ("unfinished", "killed", "openai_batch", "anthropic_batch")

# These columns of the journal hold JSON, which the product decodes with these types.
JSON_COLUMNS = {
    ("memory", "value"): JobState,
    ("recipes", "recipe"): RequestTemplate,
    ("runs", "run"): Run,
    ("openings", "record"): Attempt,
    ("filled", "cells"): list[FilledCell],
    ("batches", "batch"): SentBatch,
    ("batch_lines", "line"): BatchLine,
    ("verdicts", "problems"): list[Problem],
}
COMPRESSED_JSON_COLUMNS = {
    ("requests", "body"): Request,
    ("attempts", "record"): Attempt,
}
# These fields have their default in every archive, so layout.json is what pins them. Each has its key or position.
UNUSED_FIELDS = {
    # Only format 1 kept the results of tools in the attempt, at 23. Its own fixture has some.
    "Attempt": {23, 33},
    "AttemptSummary": {"preview_run", "record", "substituted"},
    "CopyHeader": {"outdated_output"},
    "FilledCell": {13, 14, 15},
    "InputEnding": {"lacks_line_break"},
    "JobState": {"has_unwritten_decisions"},
    "JoinedCounts": {"stale"},
    "RequestTemplate": {"compared_pack"},
    "RowExample": {"is_permanent"},  # Only the examples of joined rows are stored, and they never set it.
    "SavedAttempt": {"tool_results"},
    "SavedLink": {"run"},
    "UsedStep": {"suffix_count"},
    "Verdict": {"preview_run", "text"},
}
# A release may reword a message, so the comparisons of reports and of outputs leave these keys out.
MESSAGE_KEYS = ("message", "error_message")
COLUMNS_QUERY = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
DAY_S = 24 * 60 * 60


@pytest.fixture(params=VERSIONS)
def stored(request, ws, provider):
    unpack_small_job(ws, request.param)
    provider.script = answer_with_listing
    return ws


def test_the_format_of_a_released_version_is_stored():
    assert IS_CURRENT_FORMAT_STORED or "(unreleased)" in (FORMATS.parents[1] / "CHANGELOG.md").read_text()


@pytest.mark.skipif(not IS_CURRENT_FORMAT_STORED, reason="The current format has no archives yet.")
def test_the_stored_types_and_tables_change_only_with_a_new_format():
    """If this fails, raise the format's number and add a migration. Renew a format only if it is not released."""
    assert describe_layout() == json.loads((FORMATS / VERSIONS[-1] / "layout.json").read_text())


def test_the_request_hash_never_changes():
    request = Request("m", [{"role": "user", "content": "Crème\n"}], {"top_p": 0.5, "seed": 1, "stop": ["."]}, 9)
    assert request_hash(request, None) == "70c8b1b155ace9ca5c8c4e0dedeedf4a"


def test_a_journal_keeps_its_ledger(stored):
    ledger = [(row["id"], row["error_code"], row["total_tokens"]) for row in stored.ledger()]
    assert ledger == [
        ("007", None, 110),
        ("refused", "too_many_messages", None),
        ("midway", None, 110),
        ("edited", None, 110),
        ("midway", "http_500", None),
        ("edited", "http_401", None),
    ]


@pytest.mark.parametrize("has_journal", [True, False])
def test_a_run_resumes_a_stored_job(stored, provider, has_journal):
    before = stored.rows()
    # From format 3 on, the output keeps an unfinished tool loop too.
    manifest = json.loads(pq.read_schema(stored.at("out.parquet")).metadata[b"bulkgen"])
    last_role = "tool" if has_journal or manifest["format"] >= 3 else "user"
    if not has_journal:
        stored.lose_journal()
    stored.run(base_url=provider.url)
    last_roles = {request.prompt.split(",")[0]: request.messages[-1]["role"] for request in provider.requests}
    assert (len(provider.requests), last_roles) == (2, {"Fern": last_role, "Thyme": "user"})
    private = {"bulkgen_state": None}
    assert [row | private for row in stored.rows()[:3]] == [row | private for row in before[:3]]
    assert stored.column("title") == ["Rose Félicité", None, None, "Fern", "Thyme"]
    assert stored.json("status", "job.toml")["cost_usd"] == pytest.approx(5 * 0.0003)


@pytest.fixture
def unpack(ws, monkeypatch):
    """Yield a function that unpacks an archive into the workspace, and sets the clock by the time that it was made."""
    real_time = time.time
    providers = []

    def unpack_and_set_clock(archive, *, days_later=1):
        version, scenario = archive.split("/")
        ws.provider = start_provider(scenario)
        providers.append(ws.provider)
        ws.provider.script = answer_with_title
        recorded = unpack_scenario(ws, version, scenario)
        shift_s = recorded["made_at"] + days_later * DAY_S - real_time()
        monkeypatch.setattr(time, "time", lambda: real_time() + shift_s)
        return recorded

    yield unpack_and_set_clock
    for provider in providers:
        provider.stop()


def query_journal(ws, query, name=JOURNAL):
    with closing(sqlite3.connect(ws.folder / name)) as db:
        return db.execute(query).fetchall()


def without_keys(value, keys):
    if isinstance(value, dict):
        return {key: without_keys(item, keys) for key, item in value.items() if key not in keys}
    return [without_keys(item, keys) for item in value] if isinstance(value, list) else value


def read_public_rows(ws):
    return without_keys(ws.rows(), ["bulkgen_state", *MESSAGE_KEYS])


def list_sent(ws):
    """List the prompt of each request that the provider has answered, and the role that spoke last in it."""
    return sorted((request.prompt, request.messages[-1]["role"]) for request in ws.provider.requests)


def read_stored_json(folder):
    """Yield each JSON text in a job's journals and outputs, with the type that the product decodes it with."""
    for journal in folder.glob("*.journal"):
        with closing(sqlite3.connect(journal)) as db:
            dictionaries = Dictionaries(db)
            columns = db.execute(COLUMNS_QUERY).fetchall()
            for (table, column), stored_type in (JSON_COLUMNS | COMPRESSED_JSON_COLUMNS).items():
                is_compressed = (table, column) in COMPRESSED_JSON_COLUMNS
                query = f"SELECT {column} FROM {table} WHERE length({column})"
                for (value,) in db.execute(query).fetchall() if (table, column) in columns else ():
                    yield dictionaries.decompress(value) if is_compressed else value, stored_type
    for output in folder.glob("*.parquet"):
        metadata = pq.read_metadata(output).metadata
        if b"bulkgen_steps" in metadata:
            yield metadata[b"bulkgen_steps"], JoinedManifest
            continue
        yield metadata[b"bulkgen"], Manifest
        for state in pq.read_table(output)["bulkgen_state"].to_pylist():
            yield state, OldRowState if state.startswith("[") else RowState
    for copy in folder.glob("*.journal.zst"):
        yield copy.read_bytes()[len(HEADER_PREFIX) : HEADER_BYTES], CopyHeader


def unpack_bucket(ws):
    """Put the objects of the stored job on S3 into the workspace, with the journal that its copy holds."""
    unpack_archive(ws, FORMATS / "3/bucket.tgz")
    copy = (ws.folder / f"{JOURNAL}.zst").read_bytes()
    with zstandard.ZstdDecompressor().stream_reader(copy, read_across_frames=True) as reader:
        ws.write(JOURNAL, reader.read())


@pytest.fixture
def unpack_each(ws, unpack):
    """Return a generator that puts each stored job into the workspace in turn, and yields its name."""

    def unpack_in_turn():
        for archive in ARCHIVES:
            unpack(archive)
            yield archive
            for path in ws.folder.glob("*.parquet*"):
                path.unlink()
        unpack_bucket(ws)
        yield "3/bucket"

    return unpack_in_turn()


def find_differences(old, new, path=""):
    """List the parts of a JSON value that a newer one has lost or changed. The newer one may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        lost = [f"{path}.{key} is lost" for key in old if key not in new]
        changed = (find_differences(old[key], new[key], f"{path}.{key}") for key in old if key in new)
        return lost + [difference for differences in changed for difference in differences]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        changed = (find_differences(item, new[index], f"{path}[{index}]") for index, item in enumerate(old))
        return [difference for differences in changed for difference in differences]
    return [] if old == new else [f"{path} was {old!r} and is {new!r}"]


def field_values(record):
    return tuple(record) if isinstance(record, tuple) else msgspec.structs.astuple(record)


def walk_records(decoded, stored):
    """Yield each record inside a decoded value, together with the JSON that it was decoded from."""
    if isinstance(decoded, msgspec.Struct) or hasattr(decoded, "_fields"):
        yield decoded, stored
        values = field_values(decoded)
        decoded = values if isinstance(stored, list) else dict(zip(find_defaults(decoded), values, strict=True))
    if isinstance(decoded, dict):
        for key, item in decoded.items():
            if str(key) in stored:
                yield from walk_records(item, stored[str(key)])
    elif isinstance(decoded, list | tuple):
        for item, stored_item in zip(decoded, stored, strict=False):
            yield from walk_records(item, stored_item)


def by_key(record_json):
    """Return the JSON of a record as a dictionary, in which a positional field has its position as its key."""
    return dict(enumerate(record_json)) if isinstance(record_json, list) else record_json


def find_defaults(record):
    """Return the default of each of a record's fields, by stored key or position."""
    if isinstance(record, tuple):
        return {index: record._field_defaults.get(name, msgspec.NODEFAULT) for index, name in enumerate(record._fields)}
    is_positional = record.__struct_config__.array_like
    return {
        index if is_positional else field.encode_name: (
            field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        )
        for index, field in enumerate(msgspec.structs.fields(record))
    }


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def find_lost_fields(record, stored):
    """List the stored fields of one record that are missing or different once it has been encoded again."""
    encoded = by_key(as_json(record))
    values = dict(zip(find_defaults(record), field_values(record), strict=True))
    lost = []
    for key, old in by_key(stored).items():
        if key not in encoded:
            has_survived = False
        elif isinstance(values[key], set):
            has_survived = sorted(old) == sorted(encoded[key])
        else:
            # A field that holds records may gain keys, and those records are compared in their own turn.
            has_survived = old == encoded[key] or any(walk_records(values[key], old))
        if not has_survived:
            lost.append(key)
    return lost


def read_stored_records(folder):
    for text, stored_type in read_stored_json(folder):
        yield from walk_records(msgspec.json.decode(text, type=stored_type), json.loads(text))


def test_every_stored_field_survives_decoding_and_encoding(ws, unpack_each):
    for archive in unpack_each:
        records = read_stored_records(ws.folder)
        lost = {(type(record), key) for record, stored in records for key in find_lost_fields(record, stored)}
        assert lost == set(), archive


@pytest.mark.skipif(not IS_CURRENT_FORMAT_STORED, reason="The current format has no archives yet.")
def test_every_field_of_every_stored_type_is_used_in_some_archive(ws, unpack_each):
    """A field that only ever held its default is not shown to be read back as it was written."""
    is_used = defaultdict(bool)
    for _ in unpack_each:
        for record, stored in read_stored_records(ws.folder):
            for key, default in find_defaults(record).items():
                value = by_key(stored).get(key)
                differs = bool(value) if default is msgspec.NODEFAULT else value != as_json(default)
                is_used[type(record).__name__, key] |= key in by_key(stored) and differs
    expected = {(name, key) for name, keys in UNUSED_FIELDS.items() for key in keys}
    assert {field for field, used in is_used.items() if not used} == expected


def test_every_column_of_the_journal_is_used_in_some_archive(ws, unpack_each):
    is_used = defaultdict(bool)
    for _ in unpack_each:
        for journal in ws.folder.glob("*.journal"):
            for table, column in query_journal(ws, COLUMNS_QUERY, journal):
                values = query_journal(ws, f"SELECT {column} FROM {table}", journal)
                is_used[table, column] |= any(value for (value,) in values)
    assert [column for column, used in is_used.items() if not used] == []


def test_no_archive_names_a_folder_of_the_machine_that_made_it(ws, unpack_each):
    for archive in unpack_each:
        texts = [text if isinstance(text, bytes) else text.encode() for text, _ in read_stored_json(ws.folder)]
        texts += [path.read_bytes() for path in ws.folder.rglob("*") if path.is_file()]
        for path in ws.folder.glob("*.xlsx"):
            with zipfile.ZipFile(path) as workbook:
                texts += map(workbook.read, workbook.namelist())
        assert re.findall(rb"/(?:tmp|home|root|work|Users|var)/[\w./-]*", b" ".join(texts)) == [], archive


@pytest.mark.parametrize("archive", ARCHIVES)
def test_a_stored_job_is_reported_as_it_was_when_it_was_written(ws, unpack, archive):
    """This notices two fields that have swapped places, which decoding and encoding again cannot."""
    recorded = unpack(archive)
    row_id = next(iter(recorded["show"]))
    old = {name: recorded[name] for name in ("status", "runs", "ledger")} | {"show": recorded["show"][row_id]}
    new = {
        "status": ws.json("status", "job.toml"),
        "runs": ws.json("runs", "job.toml"),
        "ledger": as_plain_json(ws.ledger()),
        "show": ws.json("show", "job.toml", row_id),
    }
    assert find_differences(without_keys(old, MESSAGE_KEYS), new) == []


@pytest.mark.parametrize("archive", [name for name in ARCHIVES if not name.endswith(UNFINISHED_SCENARIOS)])
def test_a_finished_job_sends_nothing_and_keeps_its_output(ws, unpack, maybe_lose_journal, archive):
    recorded = unpack(archive)
    before = read_public_rows(ws)
    if archive.endswith("unconfirmed"):
        # This journal never learned that its answers had been written, so it dates them again.
        before = without_keys(before, ["changed_at"])
    maybe_lose_journal()
    assert ws.run(**recorded["options"]).stopped is None
    assert ws.provider.requests == []
    assert find_differences(before, ws.rows()) == []
    status = ws.status()
    assert (status.requests, status.cost_usd) == (recorded["status"]["requests"], recorded["status"]["cost_usd"])


def test_an_unfinished_job_sends_only_the_rows_that_have_no_answer(ws, unpack, maybe_lose_journal):
    unpack("2/unfinished")
    finished = [row for row in read_public_rows(ws) if row["status"] != "pending"]
    maybe_lose_journal()
    unanswered = [("killed", "user"), ("rejected", "user")]
    if (ws.folder / JOURNAL).exists():
        # The killed run had already taken on the undone row. To the output alone, the undo still holds.
        unanswered.append(("undone", "user"))
        # This approval was applied after the kill, so only the journal holds it.
        stale = next(row for row in finished if row["id"] == "stale")
        stale["review"] = "approved"
        # The stored output does not say which model wrote this text.
        stale["model"] = MODEL
    ws.run()
    assert list_sent(ws) == unanswered
    (rejected,) = (request for request in ws.provider.requests if request.prompt == "rejected")
    assert "Too dull." in rejected.messages[-1]["content"]
    untouched = [row for row in ws.rows() if row["id"] not in ("killed", "rejected", "undone")]
    assert find_differences(finished, untouched) == []


def test_a_killed_run_resumes_after_its_tool_calls(ws, unpack, maybe_lose_journal):
    unpack("2/killed")
    maybe_lose_journal()
    has_journal = (ws.folder / JOURNAL).exists()
    ws.run()
    assert list_sent(ws) == [("killed", "tool" if has_journal else "user")]
    assert [json.loads(content)["title"] for content in ws.column("content")] == ["Fenced", "killed 1"]


def test_an_open_openai_batch_is_collected_and_not_created_again(ws, unpack, maybe_lose_journal):
    unpack("2/openai_batch")
    maybe_lose_journal()
    assert ws.run().stopped is None
    assert (ws.provider.sizes, ws.provider.live) == ([4], [])
    titles = [json.loads(content)["title"] for content in ws.column("content")]
    assert titles == ["answered 1", "repaired 1", "retried 1", "repaired 2"]

    # The row that had left the input was paid for too, so it costs nothing when it comes back.
    ws.input(named_rows("removed"))
    ws.run(on_change="redo")
    assert (ws.provider.sizes, ws.column("content")) == ([4], ['{"title": "removed 1"}'])


def test_an_open_anthropic_batch_is_recognised_and_not_created_again(ws, unpack, maybe_lose_journal):
    """The second batch is not at the provider. The address has changed since, so it may exist at the old one."""
    unpack("2/anthropic_batch")
    maybe_lose_journal()
    summary = ws.run()
    assert (summary.stopped, ws.provider.sizes, ws.provider.live) == ("endpoint", [2], [])
    titles = [content and json.loads(content)["title"] for content in ws.column("content")]
    assert titles == ["answered 1", "rose 1", "fern 1", None, None]


def test_open_batches_of_packs_verdicts_and_escalations_are_collected(ws, unpack, maybe_lose_journal):
    unpack("3/mixed_openai_batch")
    maybe_lose_journal()
    ws.provider.script = answer_without_schema
    ws.provider.validate = refuse_large_batch
    assert ws.run().stopped is None
    titles = [content and json.loads(content)["title"] for content in ws.column("content")]
    by_first_model = [f"{name} by {MODEL}" for name in ("dropped", "fern", "yew", "box")]
    assert titles == [None, f"Briefly rose by {MODEL}", "unsure by Expert", *by_first_model]

    # Each answer is billed once, and so is the verdict on each of the six.
    billed = [request for request in ws.provider.requests if request.usage]
    written = [prompt for request in billed if not is_for_judge(request) for prompt in list_row_prompts(request)]
    assert sorted(written) == ["Briefly rose", "box", "dropped", "unsure", "yew"]
    assert (sum(map(is_for_judge, billed)), ws.provider.live) == (6, [])


def test_a_stored_workbook_and_a_file_saved_from_the_page_still_apply(ws, unpack, maybe_lose_journal):
    unpack("3/judged")
    maybe_lose_journal()
    for name in ("sheet.xlsx", "saved.csv", "inbox/applied/first.csv"):
        ws.apply(name=name)
    assert {row["id"]: (row["review"], row["content"]) for row in ws.rows() if row["review"]} == {
        "rose": ("approved", "About rose, take I"),
        "fern": ("edited", "By hand"),
        "box": ("rejected", None),
        "numbered": ("edited", "A tall plant"),
        "boastful": ("approved", "About boastful with magic, take II"),
        "tool": ("rejected", None),
    }
    assert ws.provider.requests == []


def test_stored_answers_and_verdicts_outlive_a_change_of_delivery_fields(ws, unpack, maybe_lose_journal):
    unpack("3/judged")
    maybe_lose_journal()
    ws.provider.script = answer_or_judge
    ws.write("job.toml", (ws.folder / "job.toml").read_text().replace('"flex"', '"priority"'))
    assert (ws.run().waiting, ws.provider.requests) == (2, [])


def test_the_filled_file_of_a_job_with_steps_coming_back_is_no_change(ws, unpack, maybe_lose_journal):
    unpack("3/steps")
    before = read_public_rows(ws)
    maybe_lose_journal()
    ws.write("products.csv", (ws.folder / "import.csv").read_bytes())
    ws.run()
    assert ws.provider.requests == []
    assert ws.column("blurb") == [row["blurb"] for row in before]
    ws.fill("again.csv")
    assert ws.table("again.csv") == ws.table("import.csv")


def test_a_stored_copy_on_s3_gives_a_new_machine_the_history(ws, bucket):
    unpack_archive(ws, FORMATS / "3/bucket.tgz")
    for key in ("in.jsonl", "out.parquet", f"{JOURNAL}.zst"):
        bucket.store.put(key, (ws.folder / key).read_bytes())
        (ws.folder / key).unlink()
    ws.write("job.toml", (ws.folder / "job.toml").read_text().replace(BUCKET, bucket.name))
    assert ws.run().stopped is None
    assert len(ws.ledger()) == 3
    ws.undo(2)
    assert bucket.column("content") == ['{"title": "rose 1"}', '{"title": "fern 1"}']
    assert (ws.provider.requests, ws.warnings) == ([], "")


def test_an_old_review_sheet_still_applies(ws, unpack, maybe_lose_journal):
    unpack("2/shop")
    maybe_lose_journal()
    ws.apply()
    decided = {row["id"]: (row["review"], row["review_note"]) for row in ws.rows() if row["review"]}
    assert decided == {
        "rose/en": ("approved", None),
        "rose/fr": ("edited", None),
        "fern/en": ("approved", None),
        "fern/fr": ("approved", None),
        "box/en": ("edited", None),
        "box/fr": ("rejected", "Say buis."),
    }
    titles = {row["id"]: json.loads(row["content"])["title"] for row in ws.rows() if row["review"] == "edited"}
    assert titles == {"rose/fr": "Rosier ancien", "box/en": "Box for hedges"}


def test_a_new_review_sheet_has_the_same_tokens_as_the_old_one(ws, unpack, maybe_lose_journal):
    unpack("2/shop")
    maybe_lose_journal()
    new_sheet = ws.review("new.csv", with_decided=True)
    assert [line["seen"] for line in new_sheet] == [line["seen"] for line in ws.table("sheet.csv")]


def test_the_filled_file_coming_back_is_no_change(ws, unpack, maybe_lose_journal):
    unpack("2/shop")
    before = read_public_rows(ws)
    maybe_lose_journal()
    # The blank line changes the file but none of its cells, so that no cached result can stand in for reading it.
    ws.write("products.csv", (ws.folder / "import.csv").read_bytes() + b"\r\n")
    ws.run()
    assert ws.provider.requests == []
    assert find_differences(before, ws.rows()) == []
    ws.fill("again.csv")
    assert ws.table("again.csv") == ws.table("import.csv")


@pytest.mark.parametrize(("days_later", "stopped", "requests"), [(0, "budget", 0), (32, None, 1)])
def test_a_monthly_budget_remembers_what_was_spent(ws, unpack, maybe_lose_journal, days_later, stopped, requests):
    recorded = unpack("2/endpoints", days_later=days_later)
    maybe_lose_journal()
    ws.write("in.jsonl", (ws.folder / "in.jsonl").read_text() + '{"id": "new", "name": "new"}\n')
    summary = ws.run(budget=recorded["status"]["cost_usd"])
    assert (summary.stopped, len(ws.provider.requests)) == (stopped, requests)


def test_an_old_run_can_still_be_undone(ws, unpack):
    unpack("2/history")
    ws.undo(2)
    assert ws.column("content") == ['{"title": "Plain rose 1"}', '{"title": "Plain fern 1"}']


@pytest.mark.parametrize(
    ("archive", "row_id", "key", "expected_hash", "template"),
    [
        ("2/shop", "rose/fr", "rose/fr", "a2c7aa403396e35de861fefdc4ffa902", "84acbdab4b90"),
        ("2/endpoints", "tool", "tool", "3bbe87020f026b3529a71b7c5641b4dd", "df5ab39e071d"),
        ("2/history", "rose", "rose", "ed2222776739e535c261a2c6f6e64026", "96771780cfdd"),
        ("2/requests", "2/2", "7a201c368f80449b0c2f98be5b3c72da#2", "7a201c368f80449b0c2f98be5b3c72da", "e3550317fb26"),
    ],
)
def test_row_keys_request_hashes_and_template_names_never_change(
    ws, unpack, archive, row_id, key, expected_hash, template
):
    """The job starts again from nothing, so that each value is computed and none is read."""
    recorded = unpack(archive)
    ws.lose_journal()
    (ws.folder / "out.parquet").unlink()
    ws.run(**recorded["options"])
    assert query_journal(ws, f"SELECT key, hash FROM rows WHERE id = '{row_id}'") == [(key, expected_hash)]
    assert query_journal(ws, "SELECT name FROM recipes") == [(template,)]


def test_the_fingerprint_of_a_failure_never_changes(ws, provider):
    """A failed row is sent again, and paid for again, when this fingerprint changes."""
    replies = {
        "refused": MockError(400, "too_many_messages"),
        "truncated": MockAnswer(finish_reason="length"),
        "invalid": MockAnswer("Buy now!"),
        "looping": MockAnswer(tool_calls=[make_tool_call("call-1", "stock", '{"name": "fern"}')]),
    }
    provider.script = lambda request: replies[request.prompt]
    ws.write("tools.py", STOCK_TOOL)
    ws.write("rules.py", NO_SHOUTING)
    rows = [{"id": name, "prompt": name, "max_tokens": 100} for name in replies]
    del rows[0]["max_tokens"]
    ws.job(rows, tools=["tools.py:stock"], check="rules.py:check", limits={"turns": 3, "repairs": 1, "max_failed": 9})
    ws.run()
    assert dict(query_journal(ws, "SELECT code, rules FROM verdicts WHERE says = 'gave_up'")) == {
        "too_many_messages": "None ",
        "truncated": "100 False",
        "invalid_output": "100 b01959987f0251cd 1",
        "too_many_turns": "100 3",
    }


@pytest.mark.parametrize(
    ("cell", "expected_hash"),
    [
        ("<p>Rose in en, take 1</p>", "febcb015d159"),
        ("By hand", "4759f85440f0"),
        ("Crème &amp; rose", "2db1a798d820"),
        ("Cr&egrave;me\n &amp;  rose", "2db1a798d820"),
        ("'=1+1", "b299c2252049"),
        (2.0, "04e42a6ee7a9"),
        (None, "ddd9c40767f9"),
    ],
)
def test_the_hash_of_a_filled_cell_never_changes(cell, expected_hash):
    assert hash_cell(cell) == expected_hash


def compute_digest(*parts):
    return blake2b(json.dumps(parts, separators=(",", ":"), sort_keys=True).encode(), digest_size=16).hexdigest()


def test_the_account_hash_of_a_batch_never_changes(ws, unpack):
    """The hash covers the mock's port, so it cannot be a literal. The old one and a new one follow the same formula."""
    query = "SELECT json_extract(CAST(batch AS TEXT), '$.account') FROM batches"
    recorded = unpack("2/openai_batch")
    assert query_journal(ws, query) == [(compute_digest(recorded["url"], API_KEY)[:6],)]
    ws.lose_journal()
    (ws.folder / "out.parquet").unlink()
    ws.provider.keeps_batches_open = True
    ws.run()
    assert query_journal(ws, query) == [(compute_digest(ws.provider.url, API_KEY)[:6],)]


def test_the_key_of_a_learned_rate_limit_never_changes(ws, unpack):
    """Like the account hash, it covers the mock's port."""
    query = "SELECT paces.key FROM memory, json_each(CAST(memory.value AS TEXT), '$.last_run.paces') paces"
    recorded = unpack("2/dictionaries")
    assert query_journal(ws, query) == [(compute_digest(f"{recorded['url']}/chat/completions", [MODEL], None),)]
    ws.input(named_rows("new"))
    ws.run(on_change="redo")
    assert query_journal(ws, query) == [(compute_digest(f"{ws.provider.url}/chat/completions", [MODEL], None),)]


@pytest.mark.parametrize(
    ("archive", "field", "subject"),
    [
        ("3/mixed_openai_batch", "batch_workarounds", json.loads(TITLE_SCHEMA)),
        ("3/upgraded", "learned_prices", "new/model"),
    ],
)
def test_the_keys_of_workarounds_and_learned_prices_never_change(ws, unpack, archive, field, subject):
    """These cover the mock's port too, so a new row has to store them again under the same formula."""
    query = f"SELECT found.key FROM memory, json_each(CAST(memory.value AS TEXT), '$.last_run.{field}') found"
    recorded = unpack(archive)
    assert query_journal(ws, query) == [(compute_digest(recorded["url"], subject),)]
    is_batch = bool(recorded["batches"])
    ws.provider.script = answer_without_schema if is_batch else lambda request: MockAnswer(usage={"cost": 0.001})
    ws.input(named_rows("new"))
    ws.run(on_change="redo")
    assert (compute_digest(ws.provider.url, subject),) in query_journal(ws, query)
