"""A job whose input is the joined output of a job with steps."""

import shutil

import pytest
from provider import MockAnswer
from workspace import product_rows

WRITE = {"prompt": "Write {{ name }}", "review": "optional"}
LOCALISE = {"prompt": "{{ lang }} {{ write }}", "each": {"lang": ["fr"]}, "review": "optional"}


@pytest.fixture(autouse=True)
def shop(ws):
    ws.provider.script = lambda request: MockAnswer(request.prompt)
    ws.job(product_rows(2), id="sku", steps={"write": WRITE, "localise": LOCALISE})
    ws.run()


def run_next(ws, prompt="Post {{ localise }}", source="out.parquet", output="posts.parquet", **keys):
    """Run a job on another's output, and return the number of its requests and its rows' statuses and texts."""
    ws.job(name="next.toml", input=source, output=output, prompt=prompt, **keys)
    requests = ws.run("next.toml").requests
    return requests, [(row["status"], row["content"]) for row in ws.rows(output)]


def reject(ws, step, row_id):
    (ws.folder / "sheet.csv").unlink(missing_ok=True)
    ws.open_job().review("sheet.csv", step=step, all=True)
    ws.apply([line | {"decision": "reject"} for line in ws.table("sheet.csv") if line["id"] == row_id])


def rename_first_product(ws):
    ws.input([product_rows(1, name="fern")[0], product_rows(2)[1]])


POSTS = [("ok", f"Post fr Write plant {n}") for n in range(2)]


def test_a_withdrawn_text_takes_along_only_what_was_made_from_it(ws):
    assert run_next(ws) == (2, POSTS)
    assert ws.column("id", "posts.parquet") == ["P0/fr", "P1/fr"]
    tags = run_next(ws, "Tag {{ write }}", output="tags.parquet")[1]
    reject(ws, "localise", "P0/fr")
    assert run_next(ws) == (0, [("skipped", None), POSTS[1]])
    assert run_next(ws, "Tag {{ write }}", output="tags.parquet") == (0, tags)


def test_a_replaced_text_leaves_the_last_answer_and_a_fallback_costs_nothing(ws):
    run_next(ws)
    rename_first_product(ws)
    ws.run()
    assert run_next(ws, limits={"limit": 0})[1][0] == ("pending", POSTS[0][1])
    assert run_next(ws)[1][0] == ("ok", "Post fr Write fern")
    ws.undo()
    assert run_next(ws) == (0, POSTS)


def test_an_outdated_joined_output_does_not_bring_a_withdrawn_text_back(ws):
    run_next(ws)
    before = (ws.folder / "out.parquet").read_bytes()
    reject(ws, "write", "P0")
    ws.write("out.parquet", before)
    assert run_next(ws) == (0, [("skipped", None), POSTS[1]])


def test_a_job_further_on_sees_the_withdrawal_before_the_one_between_has_run(ws):
    run_next(ws)
    last = {"prompt": "Shorten {{ content }}", "source": "posts.parquet", "output": "short.parquet"}
    assert run_next(ws, **last)[0] == 2
    reject(ws, "write", "P0")
    assert run_next(ws, **last) == (0, [("skipped", None), ("ok", f"Shorten {POSTS[1][1]}")])


@pytest.mark.parametrize("name", ["copy.parquet", "export.csv"])
def test_a_copy_or_an_export_passes_a_withdrawal_on(ws, name):
    def run_on_copy():
        if name.startswith("copy"):
            shutil.copy(ws.folder / "out.parquet", ws.folder / name)
        else:
            ws.open_job().export(name)
        return run_next(ws, source=name)

    assert run_on_copy() == (2, POSTS)
    reject(ws, "write", "P0")
    assert run_on_copy() == (0, [("skipped", None), POSTS[1]])


def test_a_job_that_prints_no_step_does_not_wait_for_one(ws):
    reject(ws, "write", "P0")
    assert run_next(ws, "Name {{ name }}") == (2, [("ok", f"Name plant {n}") for n in range(2)])


def test_a_group_is_made_from_the_rows_that_have_a_text(ws):
    keys = {"prompt": "All {{ rows | map(attribute='localise') | select | join(', ') }}", "group": "lang"}
    assert run_next(ws, **keys) == (1, [("ok", "All fr Write plant 0, fr Write plant 1")])
    reject(ws, "localise", "P0/fr")
    assert run_next(ws, limits={"limit": 0}, **keys)[1] == [("pending", None)]


def test_a_job_with_steps_can_read_another_s_joined_output(ws):
    steps = {"post": {"prompt": "Post {{ localise }}"}, "short": {"prompt": "Shorten {{ post }}"}}
    ws.job(name="next.toml", input="out.parquet", output="posts.parquet", steps=steps)
    assert ws.run("next.toml").requests == 4
    reject(ws, "write", "P0")
    assert ws.run("next.toml").requests == 0
    assert ws.column("short", "posts.parquet") == [None, f"Shorten {POSTS[1][1]}"]


def test_without_ids_a_moved_row_keeps_its_answer(ws):
    steps = {
        "write": {"prompt": "Write {{ name }}"},
        "localise": {"prompt": LOCALISE["prompt"], "each": LOCALISE["each"]},
    }
    ws.job(output="plain.parquet", steps=steps)
    ws.run()
    assert run_next(ws, source="plain.parquet") == (2, POSTS)
    ws.input(product_rows(2)[::-1])
    ws.run()
    assert run_next(ws, source="plain.parquet") == (0, POSTS[::-1])


def test_a_cell_that_the_steps_have_filled_is_seen_as_it_was(ws):
    ws.write("in.csv", "sku,name,body\nP0,plant 0,old\n")
    ws.job(input="in.csv", id="sku", steps={"write": WRITE}, fill={"body": "{{ write }}"})
    ws.run()
    assert run_next(ws, "Sum up {{ body }}") == (1, [("ok", "Sum up old")])
    ws.write("in.csv", ws.fill())
    ws.run()
    assert run_next(ws, "Sum up {{ body }}") == (0, [("ok", "Sum up old")])


def test_fill_leaves_out_what_was_made_from_a_withdrawn_text(ws):
    run_next(ws, fill={"post": "{{ content }}"})
    reject(ws, "write", "P0")
    ws.open_job("next.toml").fill("posts.csv")
    assert [(line["id"], line["post"]) for line in ws.table("posts.csv")] == [("P1/fr", POSTS[1][1])]


def withdraw_in_first_step_only(ws):
    """Leave the outputs as a kill after the first step's write does, on a machine that has none of the journals."""
    before = {path: path.read_bytes() for path in ws.folder.glob("out*.parquet")}
    reject(ws, "write", "P0")
    for path, content in before.items():
        if path.name != "out.write.parquet":
            path.write_bytes(content)
    for path in ws.folder.glob("out.*.journal*"):
        path.unlink()


@pytest.mark.parametrize("links", [1, 2])
@pytest.mark.parametrize("source", ["out.localise.parquet", "out.title.parquet", "out.parquet"])
def test_a_withdrawal_that_a_kill_kept_from_the_later_steps_reaches_every_job_that_follows(ws, source, links):
    steps = {"write": WRITE, "localise": LOCALISE, "title": {"prompt": "Title {{ localise }}"}}
    ws.job(product_rows(2), id="sku", steps=steps)
    ws.run()
    job = {"prompt": "Post {{ title }}" if source == "out.parquet" else "Post {{ content }}", "source": source}
    if links == 2:
        run_next(ws, **job)
        job = {"prompt": "Shorten {{ content }}", "source": "posts.parquet", "output": "short.parquet"}
    rows = run_next(ws, **job)[1]
    withdraw_in_first_step_only(ws)
    assert run_next(ws, **job) == (0, [("skipped", None), rows[1]])


def test_a_later_step_s_output_follows_an_earlier_one_that_has_moved(ws):
    shutil.copy(ws.folder / "out.write.parquet", ws.folder / "moved.parquet")
    ws.job(product_rows(2), id="sku", steps={"write": WRITE | {"output": "moved.parquet"}, "localise": LOCALISE})
    ws.run()
    reject(ws, "write", "P0")
    ws.write("out.write.parquet", (ws.folder / "out.localise.parquet").read_bytes())
    assert run_next(ws, "Post {{ content }}", "out.localise.parquet") == (1, [("skipped", None), POSTS[1]])


def test_a_text_that_was_only_replaced_in_the_first_step_stays_in_use(ws):
    before = (ws.folder / "out.localise.parquet").read_bytes()
    rename_first_product(ws)
    ws.run()
    ws.write("out.localise.parquet", before)
    assert run_next(ws, "Post {{ content }}", "out.localise.parquet") == (2, POSTS)
