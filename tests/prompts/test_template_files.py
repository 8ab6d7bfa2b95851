"""Tests for included files, `[data]` tables and `[[messages]]`."""

import pytest
from workspace import product_rows, prompt_rows


def sent_prompts(provider):
    return sorted(request.prompt for request in provider.requests)


def test_included_files_see_the_row_the_loop_and_the_data(ws, provider):
    ws.write("parts/line.md", "{{ name }}:{{ term.say }} ")
    ws.write("macros.j2", "{% macro note() %}{{ NOTES }}{% endmacro %}")
    ws.write("terms.csv", "Terms\n\nTerm;Say\na;07\nb;2\n")
    prompt = (
        '{% import "macros.j2" as m %}{% for term in terms %}{% include "parts/line.md" %}{% endfor %}{{ m.note() }}'
    )
    ws.job(product_rows(1), prompt=prompt, data={"terms": "terms.csv"})
    ws.run()
    assert sent_prompts(provider) == ["plant 0:07 plant 0:2 hardy"]


def test_a_file_that_a_row_includes_must_be_in_the_job_folder_and_is_checked_for_changes(ws, provider):
    ws.write("secret.md", "No")
    ws.write("job/a.md", "{{ name }}")
    (ws.folder / "job/link.md").symlink_to(ws.folder / "secret.md")
    parts = ["a.md", "../secret.md", str(ws.folder / "secret.md"), "link.md", "missing.md"]
    ws.input([{"id": part, "part": part, "name": "fern"} for part in parts], "job/in.jsonl")
    ws.job(name="job/job.toml", prompt="{% include part %}")
    assert ws.run("job/job.toml").errors == {"invalid_input": 4}
    ws.write("job/a.md", "{{ name }}!")
    ws.run("job/job.toml")
    assert sent_prompts(provider) == ["fern", "fern!"]


@pytest.mark.parametrize("file, text", [("style.md", "Warm"), ("terms.csv", "say\nb\n")])
def test_the_guard_names_a_changed_file_and_keep_remembers_it(ws, file, text):
    ws.write("style.md", "Plain")
    ws.write("terms.csv", "say\na\n")
    settings = {
        "id": "sku",
        "prompt": '{% include "style.md" %} {{ terms[0].say }} {{ name }}',
        "data": {"terms": "terms.csv"},
    }
    ws.job(product_rows(110), **settings)
    ws.run()
    ws.write(file, text)
    assert f"file {file} changed" in ws.refusal()
    ws.input(product_rows(111))
    assert ws.run(on_change="keep").requests == 1
    ws.lose_journal()
    summary = ws.run()
    assert (summary.requests, summary.ok, summary.stale) == (0, 111, 110)


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"prompt": '{% include "none.md" %}'}, "none.md"),
        ({"prompt": '{% include "../up.md" %}'}, "outside"),
        ({"prompt": '{% include "bad.md" %}'}, "bad.md is not valid Jinja"),
        ({"prompt": '{% include "wrong.md" %}'}, "colour"),
        ({"prompt": "a", "data": {"notes": "in.jsonl"}}, "both"),
        ({"prompt": "a", "data": {"terms": "none.csv"}}, "none.csv"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "robot"),
        ({"messages": {"role": "user", "content": "a"}}, "double brackets"),
    ],
)
def test_an_invalid_include_table_or_message_is_refused_with_the_reason(ws, settings, expected):
    ws.write("bad.md", "{{ name")
    ws.write("wrong.md", "{{ colour }}")
    ws.job(product_rows(2), **settings)
    assert expected in ws.refusal()


@pytest.mark.parametrize("prompt_setting", [{"prompt": "{{ prompt }}"}, {}, None])
def test_messages_are_followed_by_the_prompt_or_the_request_in_the_row_or_nothing(ws, provider, prompt_setting):
    messages = [{"role": role, "content": text} for role, text in [("user", "Q"), ("user", " "), ("assistant", "A")]]
    if prompt_setting is None:
        messages.append({"role": "user", "content": "{{ prompt }}"})
    ws.job(prompt_rows(1), system="S", messages=messages, **(prompt_setting or {}))
    ws.run()
    assert [message["content"] for message in provider.requests[0].messages] == ["S", "Q", "A", "topic 0"]
