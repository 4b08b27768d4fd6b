"""Looking at a page as its reader does."""

import re

from tests.views.support import eventually


def await_text(tab, selector, text):
    tab.locator(selector, has_text=text).first.wait_for()


def await_status(tab, status):
    await_text(tab, "#heading .ds-badge", re.compile(f"^{status}$"))


def charted(tab, column):
    """A column of the charts' data, with `None` where a line breaks, once all four have it."""
    read = """column => Bokeh.documents.map(chart => [...chart.get_model_by_name("batches").data[column]])
        .filter(values => values.length).map(values => values.map(value => Number.isNaN(value) ? null : value))"""
    return eventually(lambda: len(found := tab.evaluate(read, column)) == 4 and found)[0]


def table(tab, selector):
    """The text of each row's cells, as it is laid out."""
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
    return tab.locator(f"{selector} tr:has(td)").evaluate_all(cells)
