"""An attachment counts by what it holds, and not by the length of its base64."""

import base64
import zlib

import pytest
from provider import MockAnswer
from workspace import PRICES

from bulkgen.prompts.attachments import measure_prompt
from bulkgen.text import encode_json

PAGE = b"<</Type/Page/Parent 1 0 R>>"
THREE_PAGES = b"%PDF-1.5 <</Type /Pages>> " + PAGE * 3 + bytes(900_000)
COMPRESSED_PAGES = b"%PDF-1.5 <</Type/ObjStm/Filter/FlateDecode>>stream\n" + zlib.compress(PAGE * 40) + b"endstream"


def encode(data):
    return base64.b64encode(data).decode()


def file_part(data, media_type="application/pdf"):
    return {"type": "file", "file": {"file_data": f"data:{media_type};base64,{encode(data)}"}}


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        pytest.param(file_part(THREE_PAGES), (0, 6), id="a PDF"),
        pytest.param(file_part(COMPRESSED_PAGES), (0, 80), id="compressed objects"),
        pytest.param(file_part(b"a,b\n" * 300, "text/csv"), (1200, 0), id="a text file"),
        pytest.param({"type": "document", "source": {"data": encode(THREE_PAGES)}}, (0, 6), id="a document"),
        pytest.param({"type": "input_audio", "input_audio": {"data": encode(bytes(999_999))}}, (0, 4), id="audio"),
        pytest.param({"type": "file", "file": {"file_id": "file-1"}}, (0, 2), id="an id"),
        pytest.param({"type": "file", "file": {"file_data": "né"}}, (0, 2), id="bad base64"),
        pytest.param({"type": "image_url", "image_url": "http://127.0.0.1:9/a.png"}, (0, 1), id="an image"),
    ],
)
def test_an_attachment_is_measured_by_its_content(part, expected):
    assert measure_prompt([{"role": "user", "content": [part]}], len(encode_json(part))) == expected


def test_a_document_of_plain_text_counts_as_text():
    part = {"type": "document", "source": {"type": "text", "data": "Ferns."}}
    assert measure_prompt([{"role": "user", "content": [part]}], 70) == (70, 0)


def test_files_of_different_sizes_fit_the_estimate_the_budget_and_tpm(ws, provider):
    provider.script = lambda request: MockAnswer("Read.", usage={"prompt_tokens": 4000})
    files = [THREE_PAGES, PAGE * 3, THREE_PAGES + b" "]
    rows = [
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Read."}, file_part(data)]}]}
        for data in files
    ]
    ws.job(rows, prices=PRICES, params={"max_tokens": 10}, limits={"budget": 0.2, "tpm": 100_000})
    assert ws.plan().prompt_tokens == pytest.approx(18_000, rel=0.05)
    assert ws.run(limit=2).ok == 2, ws.rows()[0]["error_message"]
    assert ws.plan().prompt_tokens == pytest.approx(4000, rel=0.05)
    assert ws.run().ok == 3
