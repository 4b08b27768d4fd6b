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

AGAIN = {
    "2-flights": {"input": "^$", "rejects": EXPECTED["2-flights"]["rejects"]},
    "3-crash-and-replay": {cell: EXPECTED["3-crash-and-replay"][cell] for cell in ("replay", "edit")},
}
"""Cells that are run a second time, at the end."""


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
    twins = [{**cell, "id": f"{cell.id}-again"} for cell in notebook.cells if cell.id in AGAIN.get(name, {})]
    notebook.cells += map(nbformat.from_dict, twins)
    nbclient.execute(notebook, cwd=str(FOLDER), timeout=300, startup_timeout=120)
    outputs = {cell.id: cell.get("outputs", []) for cell in notebook.cells}
    again = {f"{cell}-again": pattern for cell, pattern in AGAIN.get(name, {}).items()}
    for cell, pattern in {**EXPECTED[name], **again}.items():
        assert re.search(pattern, "\n".join(o.get("text") or o["data"]["text/plain"] for o in outputs[cell]))


@pytest.mark.slow
def test_the_first_goes_on_from_a_checkpoint(notebook):
    cells = {
        cell["id"]: "".join(cell["source"]) for cell in json.loads((FOLDER / "1-first-job.ipynb").read_text())["cells"]
    }
    cells["job"] = cells["job"].replace('batchDuration="1s"', 'batchDuration="100ms", checkpoint="first"')
    notebook.run("imports", cells["imports"])
    for names, total in [("job input stop", 10), ("job stop", 10), ("job input input stop", 30)]:
        for name in names.split():
            notebook.run(name, cells[name])
        assert re.search(rf"that +{total} +1", notebook.text("stop"))
    assert "The job has stopped. Run its cell again" in notebook.run("input", cells["input"])
    for name in ("job", "input", "stop"):
        notebook.run(name, cells[name])
    assert re.search(r"that +40 +1", notebook.text("stop"))
    for name in ("imports", "job", "input", "stop"):  # As after a restart of the kernel, the inbox is a new one.
        notebook.run(name, cells[name])
    assert re.search(r"that +50 +1", notebook.text("stop"))
