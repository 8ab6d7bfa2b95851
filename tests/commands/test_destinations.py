"""The files that no command may replace."""

import pytest
from workspace import product_rows

from bulkgen.errors import JobError


@pytest.fixture
def job(ws):
    ws.write("words.csv", "word\nleafy\n")
    ws.write("voice.html", "Be brief.")
    prompt = '{% include "voice.html" %} {{ name }} {{ words[0].word }}'
    ws.job(product_rows(1), id="sku", prompt=prompt, data={"words": "words.csv"}, fill={"body": "{{ content }}"})
    ws.run()
    return ws.open_job()


def assert_left_alone(ws, name, *commands):
    content = (ws.folder / name).read_bytes()
    for command in commands:
        with pytest.raises(JobError):
            command(name)
    assert (ws.folder / name).read_bytes() == content


def test_files_that_the_job_reads_are_left_alone(ws, job):
    output = ws.open_job("out.parquet")
    assert_left_alone(ws, "words.csv", job.export, job.fill, job.review, output.export, output.review)
    assert_left_alone(ws, "voice.html", job.report, job.review, output.report)


def test_sheets_and_other_outputs_are_left_alone(ws, job):
    for name in ("sheet.csv", "sheet.xlsx"):
        job.review(name)
        assert_left_alone(ws, name, job.export, job.fill)
    ws.run(output="other.parquet")
    assert_left_alone(ws, "other.parquet", job.export, job.fill)


def test_a_default_name_replaces_only_an_earlier_report(ws, job):
    assert job.report() == job.report()
    job.review("out.html")
    assert_left_alone(ws, "out.html", lambda _: job.report())
    ws.write("out.html", "<h1>Ours</h1>")
    assert_left_alone(ws, "out.html", lambda _: job.report())
    job.report("out.html")
    ws.write("photo.png", "pixels")
    assert_left_alone(ws, "photo.png", job.report)
