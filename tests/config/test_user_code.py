"""Tests for loading a job's Python files and schema."""

import pytest
from workspace import prompt_rows


@pytest.mark.parametrize(
    "files, settings, expected",
    [
        ({"t.py": "x = 1\nimport nowhere\n"}, {"tools": ["t.py:f"]}, "t.py, line 2: ModuleNotFoundError"),
        ({"t.py": "\n\ndef f(:\n"}, {"check": "t.py:f"}, "t.py, line 3: SyntaxError"),
        ({"t.py": "def stock(): ...\n"}, {"tools": ["t.py:stok"]}, 'Did you mean "stock"?'),
        ({"t.py": "\ndef f(x: 'Nothing'): ...\n"}, {"tools": ["t.py:f"]}, "t.py, line 2"),
        ({"t.py": "def f(row): ...\n"}, {"check": "t.py:f"}, "two arguments"),
        ({}, {"tools": ["gone.py:f"]}, "gone.py does not exist"),
        ({}, {"tools": ["stock"]}, "stock.py:check_stock"),
        ({"s.json": '{\n"type": "object",\n"required": }'}, {"schema": "s.json"}, "s.json, line 3"),
        ({"s.json": '{"properties": {\n"a": {\n"type": "strng"}}}'}, {"schema": "s.json"}, "s.json, line 3"),
        ({"s.json": '{"items":\n{"$ref": "http://127.0.0.1:9/s"}}'}, {"schema": "s.json"}, "line 2: the remote $ref"),
        ({"s.json": '{"$ref": "#/$defs/gone"}'}, {"schema": "s.json"}, "invalid schema"),
    ],
)
def test_broken_code_or_an_invalid_schema_is_reported_before_sending(ws, files, settings, expected):
    for name, text in files.items():
        ws.write(name, text)
    ws.job(prompt_rows(1), **settings)
    assert expected in ws.refusal()


def test_each_job_in_a_process_imports_the_modules_in_its_own_folder(ws):
    for folder, verdict in (("a", None), ("b", "No.")):
        ws.write(f"{folder}/neighbour.py", f"VERDICT = {verdict!r}")
        ws.write(f"{folder}/rules.py", "import neighbour\ndef check(row, answer):\n    return neighbour.VERDICT")
    ws.job(prompt_rows(1))
    assert [ws.run(check=f"{folder}/rules.py:check").ok for folder in "aba"] == [1, 0, 1]


def test_user_code_can_use_pandas_with_arrow(ws):
    code = "import pandas, pyarrow\ndef check(row, answer):\n    pyarrow.table(pandas.DataFrame([row])).to_pandas()\n"
    ws.write("rules.py", code)
    ws.job([{"prompt": "a"}], check="rules.py:check")
    assert ws.json("run", "job.toml", fresh=True)["ok"] == 1
