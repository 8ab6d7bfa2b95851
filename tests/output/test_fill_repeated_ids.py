"""`fill` when two products have the same id."""

import pytest

from bulkgen.errors import JobError

pytestmark = pytest.mark.usefixtures("numbered")


@pytest.mark.parametrize("before, after", [("oak elm", "elm oak"), ("oak elm", "elm"), ("oak", "elm oak")])
def test_a_text_is_not_given_to_another_row_with_its_id(ws, before, after):
    ws.job(
        [{"sku": "T", "name": name} for name in before.split()],
        id="sku",
        prompt="{{ name }}",
        fill={"body": "{{ content }}"},
    )
    ws.run()
    assert ws.fill().count("oak #1") == 1
    ws.input([{"sku": "T", "name": name} for name in after.split()])
    with pytest.raises(JobError, match="own id"):
        ws.fill()
