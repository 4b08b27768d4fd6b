"""JSON as other programs write it gives the objects that Python's parser finds, wherever the file is cut."""

import gzip
import json
import random

import pyarrow as pa
import pytest

from dstream.connectors.files import json_reader, line_reader
from dstream.formats import json_bounds, records
from dstream.formats.json_bounds import object_end, record_bounds
from tests.errors import raises
from tests.oracle import slow_after

SCHEMA = "n int, s varchar"
LAYOUTS = {
    "array": json.dumps,
    "indented array": lambda objects: json.dumps(objects, indent=2) + "\n",
    "array with no indent": lambda objects: json.dumps(objects, indent=0),
    "array of lines": lambda objects: "[\n" + ",\n".join(map(json.dumps, objects)) + "\n]",
    "arrays on lines": lambda objects: f"{json.dumps(objects[:2])}\n[]\n{json.dumps(objects[2:])}\n",
    "documents": lambda objects: "".join(json.dumps(o, indent="\t") + "\n" for o in objects).replace("\n", "\r\n"),
    "documents run together": lambda objects: "".join(json.dumps(o, indent=1) for o in objects),
    "run together": lambda objects: "".join(json.dumps(o, ensure_ascii=False) for o in objects),
    "spaced": lambda objects: " ".join(map(json.dumps, objects)),
    "hanging": lambda objects: "\n".join(json.dumps(o, separators=(",\n ", ": ")) for o in objects),
    "sequence": lambda objects: "".join(f"\x1e{json.dumps(o)}\n" for o in objects),
    "joined files": lambda objects: "".join(f"\ufeff{json.dumps(o)}\n" for o in objects),
}
BROKEN_LINES = [
    *['{"n":', '{"n":0,', '{"n":0,"x":[', "{", "}}", '{"n":0,"s":"cut', '{"n":0,"x":[{"n":0},{"n":0}', "[1, 2]"],
    *['"x":[{"n":0},{"n":0}]', '[INFO] {"n":0}', '{"n":0} more', '{"n":0}},"x":{"n":0', "{oops}", '{"n":0,"s{"n":0}'],
]


def random_objects(rng, count):
    def text():
        return "".join(rng.choices(["a", "é", "😀", '"', "\\", "{", "}", "}\n{", "],[", " "], k=rng.randrange(6)))

    inner = [{}, [], {"n": -1}, [{"n": -1}, {"n": {"n": -1}}]]
    return [{"x": rng.choice(inner), "n": n, "s": text(), "y": rng.choice(inner)} for n in range(count)]


def rows_of(objects):
    return [(each["n"], each["s"]) for each in objects]


def small_cuts(rng):
    return {"first_batch_size": rng.choice([150, 900]), "task_size": rng.choice([30, 200]), "partitions": 1}


@pytest.mark.parametrize("seed", slow_after(1, range(2)))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_its_objects_while_it_grows_and_across_restarts(bench, layout, seed):
    rng = random.Random(f"{layout} {seed}")
    objects = random_objects(rng, 12)
    rest = LAYOUTS[layout](objects).encode()
    bench.write("a", rest[:1])
    ssc, rest = bench.start("json", SCHEMA, settings=small_cuts(rng)), rest[1:]
    ssc.step()
    while rest:
        size = rng.randrange(1, 300)
        bench.append("a", rest[:size])
        ssc = bench.start("json", SCHEMA, settings=small_cuts(rng)) if rng.random() < 0.2 else ssc
        rest = rest[size:]
        ssc.step()
    ssc.processAllAvailable()
    assert bench.rows() == rows_of(objects)
    assert bench.rejected().empty


@pytest.mark.parametrize("layout", ["array", "indented array", "run together"])
def test_a_schema_is_inferred_from_any_layout(bench, layout):
    bench.write("a", LAYOUTS[layout]([{"n": 1, "x": {"s": "a"}}, {"n": 2}]))
    assert bench.read("json") == [(1, {"s": "a"}), (2, None)]


@pytest.mark.parametrize("seed", slow_after(2, range(8)))
def test_records_are_the_same_from_any_boundary_and_in_any_window(monkeypatch, seed):
    rng = random.Random(seed)
    parts = [layout(random_objects(rng, 3)) for layout in LAYOUTS.values()]
    for _ in range(15):
        chosen = [part[: rng.choice([None, rng.randrange(len(part))])] for part in rng.sample(parts + BROKEN_LINES, 4)]
        data = "\n".join([*chosen, ',{"n":{}}x']).encode()
        bounds = record_bounds(data).tolist()
        for _ in range(5):
            start = rng.choice(bounds[:-1])
            stop = rng.randrange(start, len(data)) + 1
            sure = (record_bounds(data[start:stop], final=False) + start).tolist()
            assert sure == [at for at in bounds if start <= at <= sure[-1]], (data, start, stop)
            assert (record_bounds(data[start : sure[-1]]) + start).tolist() == sure, (data, start, stop)
        with monkeypatch.context() as patch:
            patch.setattr(json_bounds, "_WINDOW_BYTES", 40)
            assert record_bounds(data).tolist() == bounds


@pytest.mark.parametrize("seed", slow_after(1, range(4)))
def test_a_broken_line_costs_only_itself(bench, monkeypatch, seed):
    monkeypatch.setattr(records, "BLOCK_RECORDS", 3)
    rng = random.Random(seed)
    objects, broken = random_objects(rng, 2 * len(BROKEN_LINES)), rng.sample(BROKEN_LINES, len(BROKEN_LINES))
    lines = [json.dumps(each) for each in objects]
    for at, line in enumerate(broken):
        lines.insert(3 * at + 1, line)
    path = bench.write("a", "\n".join(lines) + "\n")
    assert bench.read("json", SCHEMA, settings=small_cuts(rng) if seed else {}) == rows_of(objects)
    found = {tuple(row) for row in bench.rejected()[["origin", "record"]].values}
    assert found == {(f"{path}, line {3 * at + 2}", line) for at, line in enumerate(broken)}


@pytest.mark.parametrize("odd", [*BROKEN_LINES, '{"n":\n{"n":-1}\n}', '{"n":-1}{"n":-2}', '{\n "x":[\n  {"n":-1}\n}'])
def test_lines_are_taken_for_records_only_if_they_are(odd):
    data = ('{"n":1}\n' * 20 + f"{odd}\n" + '{"n":1}\r\n' * 20).encode()
    lines = records.line_bounds(data)
    assert json_bounds.are_records(data, lines) == (record_bounds(data).tolist() == lines.tolist())


def test_a_line_that_leaves_an_object_open_does_not_hold_up_a_growing_log(bench):
    bench.write("a", '{"n":1}\n')
    bench.read("json", "n int")
    bench.append("a", '{"n":\n{"n":2}\n')
    assert bench.read("json", "n int") == [(1,), (2,)]
    assert bench.rejected()["record"].tolist() == ['{"n":']


@pytest.mark.parametrize("damage", [('"n": 2,', '"n": 2'), ('"n": 2,', '"n": {"m": 2,'), ('"n": 2,', '"n: 2,')])
def test_a_broken_element_is_one_rejected_record_and_its_parts_are_no_rows(bench, damage):
    bench.write("a", json.dumps([{"n": n, "x": [{"n": 0}]} for n in (1, 2, 3)], indent=2).replace(*damage))
    assert bench.read("json", "n int") == [(1,), (3,)]
    assert len(bench.rejected()) == 1


def test_a_document_that_is_cut_short_waits_and_gives_no_rows_of_its_parts(bench):
    bench.write("a", json.dumps({"n": 1, "x": [{"n": 0}] * 3}, indent=2)[:-8])
    assert bench.read("json", "n int") == []
    assert bench.rejected().empty
    bench.append("a", '\n{"n":2}\n')
    assert bench.read("json", "n int") == [(2,)]
    assert len(bench.rejected()) == 1


def test_an_element_that_is_no_object_is_rejected_alone(bench):
    bench.write("a", '[{"n":1},null,{"n":2},"a{",{"n":02},{"n":3}]')
    assert bench.read("json", "n int") == [(1,), (2,), (3,)]
    assert len(bench.rejected()) == 3


@pytest.mark.parametrize("layout", ["array", "indented array", "run together", "documents"])
@pytest.mark.parametrize("name", ["a", "a.gz"])
def test_the_limit_is_on_a_record_and_not_on_its_line(bench, monkeypatch, layout, name):
    for module in (line_reader, json_reader):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 200)
    objects = [{"n": n, "x": [{"n": -1, "s": '\\"}'}] * (50 if n == 7 else 0)} for n in range(20)]
    data = LAYOUTS[layout](objects).encode()
    bench.write(name, gzip.compress(data) if name == "a.gz" else data)
    assert bench.read("json", "n int") == [(n,) for n in range(20) if n != 7]
    assert ["the limit is 200" in detail for detail in bench.rejected()["detail"]] == [True]


def test_the_end_of_a_long_object_is_found_wherever_it_is_cut():
    data = json.dumps({"s": '\\"}\\', "x": [{"\\\\": "{"}]}).encode()
    for size in range(1, 8):
        assert object_end((data + b",{}")[at : at + size] for at in range(0, len(data) + 3, size)) == len(data)


def test_a_byte_of_a_wide_character_is_no_brace(bench):
    objects = [{"n": n, "s": "表ボマ"[: n % 4]} for n in range(12)]
    bench.write("a", json.dumps(objects, ensure_ascii=False).encode("shift_jis"))
    assert bench.read("json", SCHEMA, encoding="shift_jis", settings={"task_size": 50}) == rows_of(objects)


@pytest.mark.parametrize("schema", ["s varchar", None])
def test_half_a_surrogate_pair_is_a_replacement_character(bench, schema):
    texts = ["cut \ud83d", "\ude00 😀\ud83d\ud83d😀", "\\ud83d \\\ud83d", "😀"]
    bench.write("a", "".join(json.dumps({"s": text}) + "\n" for text in texts))
    bench.write("b", json.dumps({"s": "\udead"}, indent=2).replace("dead", "DEAD"))
    wanted = [text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in [*texts, "\udead"]]
    assert bench.read("json", schema) == [(text,) for text in wanted]


TWINS = '{"b":1.5,"B":3,"x":[{"T":1,"t":"a"}]}\n{"B":4,"b":null,"x":[{"t":"b"}]}\n{"B":5}\n'


@pytest.mark.parametrize(
    "schema",
    [
        "b double, B_1 int, x struct(t varchar, T_1 int)[]",
        'b double, "B" int, x struct(t varchar, T int)[]',
        pa.schema({"b": pa.float64(), "B": pa.int32(), "x": pa.list_(pa.struct({"t": pa.string(), "T": pa.int32()}))}),
    ],
)
def test_a_given_schema_tells_keys_apart_by_case(bench, schema):
    bench.write("a", TWINS)
    rows = bench.read("json", schema)
    assert rows == [(1.5, 3, [{"t": "a", "T_1": 1}]), (None, 4, [{"t": "b", "T_1": None}]), (None, 5, None)]


@pytest.mark.parametrize(("column", "values"), [("b", [1.5, None, None]), ("B_1", [3, 4, 5])])
def test_a_column_does_not_take_the_key_of_one_that_is_not_in_use(bench, column, values):
    bench.write("a", TWINS)
    bench.read("json", "b double, B_1 int", then=lambda stream: stream.select(column))
    assert bench.values() == values


def test_keys_that_differ_in_case_are_two_fields(bench):
    bench.write("a", '{"B":2}\n'), bench.write("b", TWINS)
    assert bench.read("json") == [
        (2, None, None),
        (3, 1.5, [{"T_1": 1, "t": "a"}]),
        (4, None, [{"T_1": None, "t": "b"}]),
        (5, None, None),
    ]
    assert bench.stream.columns == ["B_1", "b", "x"]


def test_keys_that_differ_in_case_reach_a_sink_and_are_read_back(bench, tmp_path):
    bench.write("a", TWINS)
    ssc = bench.start("json")
    bench.stream.toFiles(tmp_path / "out", "json")
    ssc.processAllAvailable()
    rows, bench.checkpoint = bench.rows(), tmp_path / "second"
    assert bench.read("json", path=tmp_path / "out") == rows


@pytest.mark.parametrize(
    ("format", "texts"), [("json", ['{"B":1}\n', '{"b":"x","B":2}\n']), ("csv", ["B\n1\n", "b,B\nx,2\n"])]
)
def test_a_name_in_another_case_that_comes_later_is_a_new_column(bench, format, texts):
    bench.write("a", texts[0])
    bench.read(format)
    bench.write("b", texts[1])
    with raises("SCHEMA_MISMATCH", 'schema="B bigint, b_1 varchar"'):
        bench.read(format)
    assert bench.read(format, "B bigint, b_1 varchar")[-1] == (2, "x")
