"""Two jobs of one notebook on one checkpoint."""

import pytest

pytestmark = pytest.mark.slow

JOB = """
import pyarrow as pa
{name} = StreamingContext(batchDuration="50ms", checkpoint="shared"{options})
{name}.tableStream([pa.table({{"n": [1]}})]).toFiles("{name}")
try:
    {name}.step()
except Exception as error:
    print(error)
"""


def test_another_job_is_refused_without_stopping_the_first_until_it_is_confirmed(notebook):
    notebook.run("first", JOB.format(name="first", options=""))
    shown = notebook.run("second", JOB.format(name="second", options=""))
    assert "keeps none" in shown and notebook.value("first.status()['status']") != "stopped"
    option = shown[shown.index("acceptSinkChangeAt=") :].split()[0]
    assert "keeps none" not in notebook.run("second", JOB.format(name="second", options=f", {option}"))
    assert notebook.value("first.status()['status']") == "stopped"
