"""A summary that is read after the output has changed."""

import pandas as pd
import pytest

from bulkgen.errors import JobError


@pytest.mark.usefixtures("numbered")
def test_a_summary_follows_new_answers_but_not_other_rows(ws):
    ws.job()
    job = ws.open_job(input=pd.DataFrame({"id": ["a"], "prompt": ["oak"]}, index=[7]))
    first = job.run()
    job.retry(row=["a"])
    assert first.to_pandas()["content"].to_dict() == {7: "oak #2"}
    ws.open_job(input=pd.DataFrame({"id": ["a"], "prompt": ["elm"]}, index=[8])).run()
    with pytest.raises(JobError, match="different rows"):
        first.to_pandas()
