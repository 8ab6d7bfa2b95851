"""The names of settings and tables that a job may also use for its own variables and columns."""

import pytest
from workspace import product_rows

NAMES = ["pack", "checks", "judge", "escalate", "steps", "publish", "notify"]
COLUMNS = [*NAMES, "max_input_age", "api_key_file", "judge_reason", "error_step", "purpose", "pack_size"]


def test_names_that_version_0_2_left_free_still_work_as_variables(ws):
    prompt = " ".join(f"{{{{ {name} }}}}" for name in NAMES)
    ws.job(product_rows(1), id="sku", prompt=prompt, each={name: [name] for name in NAMES})
    assert ws.run().ok == 1
    assert ws.provider.requests[0].prompt == " ".join(NAMES)


def test_pack_can_name_a_table_a_list_column_and_a_header(ws):
    ws.write("packs.csv", "size\nsix\n")
    ws.job(product_rows(1), id="sku", prompt="{{ pack[0].size }}", data={"pack": "packs.csv"}, headers={"pack": "a"})
    ws.run()
    ws.job(product_rows(1, sizes=["ten"]), id="sku", prompt="{{ pack }}", each={"pack": "sizes"})
    ws.run()
    assert [request.prompt for request in ws.provider.requests] == ["six", "ten"]


def test_any_such_name_can_be_a_column(ws):
    prompt = " ".join(f"{{{{ {name} }}}}" for name in COLUMNS)
    ws.job(product_rows(1, **dict.fromkeys(COLUMNS, "x")), id="sku", prompt=prompt)
    assert ws.run().ok == 1
    assert [ws.rows()[0][name] for name in COLUMNS] == ws.provider.requests[0].prompt.split()


@pytest.mark.parametrize("table", ["each", "data", "headers", "params"])
def test_a_pack_size_below_a_table_s_heading_is_a_mistake(ws, table):
    ws.job(product_rows(1), id="sku", prompt="{{ name }}", **{table: {"pack": 10}})
    assert '"pack" belongs at the top' in ws.refusal()
