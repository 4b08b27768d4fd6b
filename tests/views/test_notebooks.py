import json
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"

EXPECTED = {
    "1-first-job": {"job": r"stopped(.|\n)*\('the', 10\)", "plot": "a plot of 8 rows", "stop": r"that +10 +1"},
    "2-flights": {
        "start": r"336,778 rows in.* 2 rejected",
        "plot-days": "a plot of 1,092 rows",
        "plot-carriers": "a plot of 16 rows",
        "rejects": r"late(.|\n)*malformed",
        "stop": "2013-12-31",
    },
    "3-crash-and-replay": {
        "recover": r"resumes after(.|\n)*exit status 0",
        "compare": "True",
        "replay": "exit status 0",
        "edit": r"batch 15(.|\n)*exit status 1",
    },
    "4-cluster": {
        "threads": "20,000 rows in",
        "cluster": r"resumes after(.|\n)*80,000 rows in",
        "input": "100,000 numbers",
    },
    "5-learning": {
        "plot": "a plot of 53 rows",
        "run": r"baseline: off by 14\.5 minutes\s+model: off by 12\.\d minutes",
        "past": r"1 October +31 December\nleft_late",
    },
}


def test_every_notebook_is_tested_and_holds_no_output():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(EXPECTED)
    for path in FOLDER.glob("*.ipynb"):
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in json.loads(path.read_text())["cells"]
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_it_runs_and_is_saved_with_its_last_state(name, jupyter_home):
    import nbclient
    import nbformat

    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(FOLDER), timeout=300, startup_timeout=120)
    outputs = {cell.id: cell.get("outputs", []) for cell in notebook.cells}
    for cell, pattern in EXPECTED[name].items():
        assert re.search(pattern, "\n".join(o.get("text") or o["data"]["text/plain"] for o in outputs[cell]))
