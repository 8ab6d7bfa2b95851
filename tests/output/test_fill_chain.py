"""Tests which files and columns a chained job may fill."""

import pytest

from bulkgen import JobError

pytestmark = pytest.mark.usefixtures("numbered")
FEED = "code,name,blurb\nf,fern,green\nm,moss,soft\n"


def run_chain(ws, prompt, **keys):
    ws.write("in.csv", FEED)
    ws.job(input="in.csv", prompt=prompt, **keys)
    fill = {"blurb": "{{ content }}"}
    ws.job(name="de.toml", input="out.parquet", output="de.parquet", prompt="de {{ content }}", fill=fill)
    ws.run()
    ws.run("de.toml")


def fill_feed(ws):
    return ws.open_job("de.toml", input="in.csv").fill("shop.csv").read_text()


@pytest.mark.parametrize("prompt", ["{{ row | tojson }}", "{% for line in rows %}{{ line.blurb }}{% endfor %}"])
def test_a_column_that_the_first_job_prints_without_naming_it_is_refused(ws, prompt):
    run_chain(ws, prompt, group="code")
    with pytest.raises(JobError, match='cannot write "blurb"'):
        fill_feed(ws)


def test_a_column_that_the_first_job_does_not_print_is_filled(ws):
    run_chain(ws, "{% for line in rows %}{{ line.name }}{% endfor %}", group="code")
    assert "f,de fern #1 #1" in fill_feed(ws)


def test_a_feed_that_the_first_job_s_guard_refused_is_not_filled(ws):
    run_chain(ws, "Sell {{ name }}", id="code")
    ws.write("in.csv", FEED.replace("fern", "").replace("moss", ""))
    ws.refusal()
    with pytest.raises(JobError, match="guard refused"):
        fill_feed(ws)
