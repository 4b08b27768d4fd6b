"""The drawing of stages, and their times."""

import operator
import re

import pandas as pd
import pytest

from tests.views.browser.support import await_text, table
from tests.views.support import eventually

pytestmark = pytest.mark.slow

FAULTS = """svg => {
    const faults = [], boxes = [...svg.querySelectorAll("rect")].map(rect => rect.getBoundingClientRect());
    for (const text of svg.querySelectorAll("text")) {
        const own = text.getBoundingClientRect(), box = text.parentNode.querySelector("rect").getBoundingClientRect();
        if (own.right > box.right || own.bottom > box.bottom) faults.push(`${text.textContent} leaves its box`);
    }
    for (const arrow of svg.querySelectorAll("path")) {
        for (let along = 0; along < arrow.getTotalLength(); along += 2) {
            const {x, y} = arrow.getPointAtLength(along).matrixTransform(arrow.getScreenCTM());
            const at = boxes.findIndex(box => box.left + 1 < x && x < box.right - 1 && box.top < y && y < box.bottom);
            if (at >= 0) faults.push(`an arrow crosses stage ${at + 1}`);
        }
    }
    return [...new Set(faults)];
}"""


def drawn(tab):
    """The steps of each stage, as they are shown."""
    steps = """boxes => boxes.map(box => [...box.querySelectorAll("text")].slice(2).map(
        text => text.textContent))"""
    return tab.locator("#graph g").evaluate_all(steps)


def explained(ssc):
    return [steps.split(" -> ") for steps in re.findall(r"stage \d+ \(.*?\): (.*)", ssc.explain())]


def numbers(tab):
    """The stage numbers of each row of times, and its name."""
    rows = (re.fullmatch(r"([\d, ]*)(.*)", row[0].strip()) for row in table(tab, "#times"))
    return sorted((row[1].strip(), row[2]) for row in rows)


def test_a_long_job_shows_every_step_whole_and_no_arrow_crosses_one(tab, ssc, page):
    orders = ssc.tableStream([pd.DataFrame({"shop": ["north"], "n": [1]})])
    for n in range(16):
        orders = orders.where(f"n != {n + 2}")
    orders = orders.where(f"shop NOT IN ('{'東京都千代田区' * 5}', 'two  spaces', '{'w' * 90}')")
    totals = orders.groupBy("shop").agg("sum(n) AS n").changes().select("shop", "n")
    totals.dropDuplicates(["shop", "n"]).union(orders).dropDuplicates(["n"]).toMemory()
    orders.groupBy("n").agg("count(*) AS orders").toMemory()
    ssc.step()
    tab.goto(page.url)
    await_text(tab, "#times b", "1")
    assert drawn(tab) == explained(ssc) and len(drawn(tab)[0]) > 17
    [joined] = [steps for steps in drawn(tab) if "union" in steps]
    assert joined[0].startswith("state distinct") and joined[1] == "union"
    assert sorted(int(n) for row, _ in numbers(tab) for n in row.split(", ") if n) == [*range(1, len(drawn(tab)) + 1)]
    assert tab.locator("#graph svg").evaluate(FAULTS) == []
    is_cut = "cells => cells.some(cell => cell.scrollWidth > cell.clientWidth)"
    assert not tab.locator("#times td").evaluate_all(is_cut)


@pytest.mark.parametrize(("width", "expected"), [(2, ["1", "2", "3", "4"]), (1, ["1, 2"])])
def test_stages_of_like_names_have_their_own_numbers(tab, ssc, page, width, expected):
    pairs = ssc.queueStream([ssc.sparkContext.parallelize([(1, 1), (2, 2)], width)])
    for _ in range(3):
        pairs = pairs.map(lambda pair: pair[::-1]).reduceByKey(operator.add, width)
    pairs.foreachRDD(lambda rdd: None)
    ssc.step()
    tab.goto(page.url)
    await_text(tab, "#times b", "1")
    assert [number for number, _ in numbers(tab) if number] == expected


def test_windows_and_transforms_have_one_time_each_and_a_callbacks_go_by_its_name(tab, ssc, page):
    def report(rdd):
        rdd.reduceByKey(operator.add, 3).collect()

    words = ssc.queueStream([ssc.sparkContext.parallelize("abcab", 2)] * 3).map(lambda word: (word, 1))
    totals = words.window(3, 1).reduceByKey(operator.add, 2).updateStateByKey(lambda ones, total: sum(ones))
    totals.transform(lambda rdd: rdd.sortBy(operator.itemgetter(1))).foreachRDD(report)
    for _ in range(3):
        ssc.step()
    tab.goto(page.url)
    await_text(tab, "#times b", "1")
    rows = numbers(tab)
    assert [number for number, _ in rows if number] == [str(n + 1) for n in range(len(drawn(tab)))]
    assert not any("sortBy" in name for _, name in rows)
    assert {number for number, name in rows if name.startswith("foreachRDD(report")} == {""}


def test_a_redraw_keeps_the_readers_place(tab, ssc, page):
    pairs = ssc.queueStream([ssc.sparkContext.parallelize([(1, 1), (2, 2)], 2)] * 2)
    for _ in range(20):
        pairs = pairs.map(lambda pair: pair[::-1]).reduceByKey(operator.add, 2)
    pairs.map(lambda pair: "no number").toTable("n int").toMemory()
    ssc.step()
    tab.set_viewport_size({"width": 500, "height": 500})
    tab.goto(page.url)
    await_text(tab, "#rejected code", "no number")
    await_text(tab, "#times b", "1")
    tab.wait_for_selector("#charts canvas")
    place = "[...document.querySelectorAll('.ds-scroll')].map(box => [box.scrollLeft, box.scrollTop])"
    tab.evaluate("document.querySelectorAll('.ds-scroll').forEach(box => box.scrollTo(40, 40))")
    tab.evaluate("getSelection().selectAllChildren(document.querySelector('#heading b'))")
    before = tab.evaluate(place)
    assert before[0] == [40, 0] and before[-1] == [40, 0]
    ssc.step()
    eventually(lambda: len(table(tab, "#rejected")) == 4)
    assert tab.evaluate(place) == before and tab.evaluate("String(getSelection())") == "shop"
