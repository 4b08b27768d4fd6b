"""Live displays in a real JupyterLab."""

import json
import os
import re
import subprocess
import sys
import uuid

import pytest

from tests.views.support import eventually

pytestmark = pytest.mark.slow

JOB = """
from dstream import StreamingContext
ssc = StreamingContext(batchDuration="200ms")
rows = ssc.rateStream(20)
view = rows.select("value", *(f"value AS a_long_column_name_{n}" for n in range(12))).toMemory()
rows.foreachBatch(lambda frame, batch: print("filler\\n" * 40, "said in batch", batch))
ssc.start()
"""


@pytest.fixture(scope="module")
def lab(jupyter_home):
    """The URL of a server, which asks nothing of the internet."""
    token = uuid.uuid4().hex
    options = {
        "ServerApp.ip": "127.0.0.1",
        "ServerApp.port": 0,
        "ServerApp.allow_root": True,
        "IdentityProvider.token": token,
        "LabApp.open_browser": False,
        "LabApp.expose_app_in_browser": True,
        "LabApp.news_url": None,
        "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "LabApp.extension_manager": "readonly",
    }
    command = [sys.executable, "-m", "jupyterlab", *(f"--{key}={value}" for key, value in options.items())]
    environment = {**os.environ, "JUPYTER_RUNTIME_DIR": str(jupyter_home)}
    with (
        open(jupyter_home / "lab.log", "w") as log,
        subprocess.Popen(command, cwd=jupyter_home, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            found = eventually(lambda: re.search(r"127\.0\.0\.1:[1-9]\d+", (jupyter_home / "lab.log").read_text()))
            yield lambda name: f"http://{found[0]}/lab/workspaces/{name}/tree/{name}.ipynb?token={token}"
        finally:
            server.terminate()


class Notebook:
    """An open notebook of code cells, which are known by their positions."""

    def __init__(self, tab, lab, folder, *sources):
        self.tab, name = tab, uuid.uuid4().hex
        empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        cells = [{**empty, "id": f"cell-{at}", "source": source} for at, source in enumerate(sources)]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        saved = {"cells": cells, "metadata": kernel, "nbformat": 4, "nbformat_minor": 5}
        (folder / f"{name}.ipynb").write_text(json.dumps(saved))
        tab.set_viewport_size({"width": 1240, "height": 1800})
        tab.on("dialog", lambda dialog: dialog.accept())
        tab.goto(lab(name))
        self.await_kernel()

    def await_kernel(self):
        self.tab.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.connectionStatus == 'connected'"
        )

    def do(self, script):
        self.tab.evaluate(f"async () => {{ const panel = jupyterapp.shell.currentWidget; await {script}; }}")

    def run(self, *cells):
        for at in cells:
            self.do(f"(panel.content.activeCellIndex = {at}, jupyterapp.commands.execute('notebook:run-cell'))")

    def output(self, at):
        return self.tab.locator(".jp-CodeCell").nth(at).locator(".jp-Cell-outputArea")

    def shows(self, at, pattern):
        """Only what can be seen counts."""
        return eventually(lambda: re.search(pattern, self.output(at).inner_text()))


@pytest.fixture
def notebook(tab, lab, jupyter_home):
    opened = []
    yield lambda *sources: opened.append(Notebook(tab, lab, jupyter_home, *sources)) or opened[0]
    opened[0].do("panel.sessionContext.shutdown()")


def test_a_card_that_nothing_redraws_is_not_shown_as_running(notebook, tab):
    book = notebook(JOB, "ssc", "view")
    book.run(0, 2)
    book.shows(0, r"dstream\s+running\s")
    book.do("panel.context.save()")
    tab.reload()
    book.await_kernel()
    book.shows(0, r"was running(.|\n)*Not updated since .* UTC")
    assert "running" not in book.output(2).inner_text()

    book.run(1)
    batch = book.shows(1, r"dstream\s+running\s+batch \d+")[0]
    eventually(lambda: batch not in book.output(1).inner_text())
    book.do("panel.sessionContext.restartKernel()")
    book.shows(1, r"was running(.|\n)*Not updated since .* UTC")


def test_a_redraw_keeps_the_place_in_a_jobs_output_and_in_a_wide_table(notebook, tab):
    book = notebook(JOB, "view")
    book.run(0, 1)
    batch = int(book.shows(1, r"after batch (\d+)")[1])
    book.shows(0, "said in batch")
    scroll = """(output, to) => [...output.querySelectorAll("*")]
        .filter(box => getComputedStyle(box).overflowX == "auto")
        .map(box => (to && box.scrollTo(...to), [box.scrollLeft, box.scrollTop])).filter(([x, y]) => x || y)"""
    assert book.output(0).evaluate(scroll, [0, -50]) == [[0, -50]]
    assert book.output(1).evaluate(scroll, [70, 0]) == [[70, 0]]
    later = max(batch, int(book.shows(0, r"said in batch (\d+)\s*$")[1])) + 10
    eventually(lambda: int(book.shows(0, r"said in batch (\d+)\s*$")[1]) > later)
    eventually(lambda: int(book.shows(1, r"after batch (\d+)")[1]) > later)
    assert [book.output(at).evaluate(scroll) for at in (0, 1)] == [[[0, -50]], [[70, 0]]]


def test_displays_of_a_cells_earlier_run_say_that_they_are_out_of_date(notebook):
    book = notebook(JOB, "view", "view.plot('value', 'a_long_column_name_0')")
    book.run(0, 1, 2)
    book.output(2).locator("img").wait_for()
    book.run(0)
    for at in (1, 2):
        book.shows(at, "Out of date: this is from an earlier run")
    assert book.output(2).locator("img").evaluate("image => image.naturalWidth") > 0
    book.run(1)
    book.shows(1, "after batch")
    assert "Out of date" not in book.output(0).inner_text() + book.output(1).inner_text()
