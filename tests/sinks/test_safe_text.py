"""JSON that any parser reads, and CSV that a spreadsheet does not evaluate."""

import csv
import json
import math
import random
import sqlite3

import pyarrow as pa
import pytest

from dstream.connectors.files.sink.recall import read_back
from dstream.connectors.kafka.sink import Encoder
from dstream.core.storage import Storage
from dstream.expr.database import json_lines
from dstream.expr.schemas import canonical
from tests.engine.support import context
from tests.errors import raises

FLOATS = [math.nan, math.inf, -math.inf, -1.5, None]
SPELLED = ["NaN", "Infinity", "-Infinity", -1.5, None]
TEXT = 'NaN, "Infinity\\" \\\\", -Infinity\x01'
ROWS = pa.table({"x": FLOATS, "NaN": [{"l": [x, x], "s": TEXT} for x in FLOATS]})
EXPECTED = [{"x": x, "NaN": {"l": [x, x], "s": TEXT}} for x in SPELLED]


def strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


def write(folder, rows, *arguments, **options):
    with context(folder / "ckpt") as ssc:
        ssc.tableStream([rows]).toFiles(folder / "out", *arguments, **options)
        ssc.processAllAvailable()
    [path] = folder.glob("out/part-*")
    return path


@pytest.mark.parametrize("schema", [None, ROWS.schema])
def test_json_files_are_valid_and_are_read_back(tmp_path, schema):
    path = write(tmp_path, ROWS, "json")
    assert list(map(strictly, path.read_text().splitlines())) == EXPECTED
    with context(tmp_path / "again") as ssc:
        view = ssc.fileStream(path.parent, "json", schema).toMemory()
        ssc.processAllAvailable()
        assert repr(view.toArrow().to_pylist()) == repr(ROWS.to_pylist())
    recalled = read_back(Storage(path.parent), [path.name], canonical(ROWS.schema))
    assert repr(recalled.to_pylist()) == repr(ROWS.to_pylist())


def test_a_column_with_no_finite_value_is_inferred_as_floats(tmp_path):
    path = write(tmp_path, ROWS.select(["x"])[:3], "json")
    with context(tmp_path / "again") as ssc:
        assert ssc.fileStream(path.parent, "json").schema.types == [pa.float64()]


def test_no_text_is_changed_beside_a_nan():
    rng = random.Random(1)
    texts = ["".join(rng.choices(['"', "\\", "NaN", "-", "Infinity", ",", ":", "\x01", "é"], k=6)) for _ in range(2000)]
    maps = pa.array([[(text, math.nan)] for text in texts], pa.map_(pa.string(), pa.float32()))
    lines = json_lines(pa.table({"a": texts, "m": maps, "b": texts})).to_pylist()
    assert list(map(strictly, lines)) == [{"a": text, "m": {text: "NaN"}, "b": text} for text in texts]


def test_kafka_values_are_valid_json():
    assert list(map(strictly, Encoder(ROWS.schema, "json", None, None).values(ROWS).to_pylist())) == EXPECTED


def test_nested_values_in_sqlite_are_valid_json(tmp_path):
    with context(tmp_path / "ckpt") as ssc:
        ssc.tableStream([ROWS]).select('"NaN" AS v').toDatabase(tmp_path / "a.db", "t")
        ssc.processAllAvailable()
    stored = sqlite3.connect(tmp_path / "a.db").execute("SELECT v FROM t").fetchall()
    assert [strictly(text) for (text,) in stored] == [row["NaN"] for row in EXPECTED]


FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", " =1", "\n=1", "\uff1d1", "'=1"]
HARMLESS = ["a=1", "a\n=1", "'a", "1-2", ""]


@pytest.mark.parametrize("escapes", [False, True])
def test_only_the_option_escapes_formulas_and_numbers_stay_numbers(tmp_path, escapes):
    texts, mark = FORMULAS + HARMLESS, "'" * escapes
    rows = pa.table({"=name": texts, "-n": [-1] * len(texts), "x": [-0.5] * len(texts)})
    path = write(tmp_path, rows, "csv", escapeFormulas=escapes)
    with path.open(newline="", encoding="utf-8") as file:
        header, *written = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert header == [f"{mark}=name", f"{mark}-n", "x"]
    assert written == [[mark * (text in FORMULAS) + text, -1, -0.5] for text in texts]
    assert read_back(Storage(path.parent), [path.name], rows.schema, escapes) == rows


def test_a_lone_column_of_numbers_with_a_null_is_not_escaped(tmp_path):
    path = write(tmp_path, pa.table({"n": [-1, None]}), "csv", escapeFormulas=True)
    assert path.read_text().splitlines() == ['"n"', '"-1"', '""']


def test_only_csv_has_the_option(tmp_path):
    with raises("INVALID_ARGUMENT", "escapeFormulas is an option of csv files"):
        write(tmp_path, ROWS, "json", escapeFormulas=True)
