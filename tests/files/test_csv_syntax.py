"""CSV as other programs write it gives the values that Python's csv module wrote, wherever the file is cut."""

import csv
import io
import random

import pytest

from dstream.connectors.files import csv_reader
from dstream.formats import records
from tests.errors import raises
from tests.files.test_json_syntax import small_cuts
from tests.oracle import slow_after

SCHEMA = "n int, s varchar, t varchar"
BACKSLASH = {"escapechar": "\\", "doublequote": False}


def by_python(**dialect):
    def write(rows):
        sink = io.StringIO()
        csv.writer(sink, **{"lineterminator": "\n", **dialect}).writerows(rows)
        return sink.getvalue()

    return write


def by_spark(rows):
    """Only fields that need quotes get them, and only there is a backslash escaped."""
    quoted = by_python(quoting=csv.QUOTE_ALL, **BACKSLASH)
    fields = ([quoted([[v]])[:-1] if set(str(v)) & set('",\n') else str(v) for v in row] for row in rows)
    return "".join(",".join(row) + "\n" for row in fields)


def unquoted(delimiter):
    return lambda rows: "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


ANY = ["a", "é", " ", ",", ";", "\t", '"', '"', "'", "\\", "\\", "\n", "n"]
PLAIN = ["a", "é", " ", '"', '"', "\\d"]
WRITERS = {
    "standard": (by_python(), ANY, {}),
    "standard tabs": (by_python(delimiter="\t"), ANY, {}),
    "standard semicolons": (by_python(delimiter=";", lineterminator="\r\n"), ANY, {}),
    "spark": (by_spark, ANY, {}),
    "spark, as named": (by_spark, ANY, {"quote": '"', "escape": "\\"}),
    "mysql enclosed": (by_python(quoting=csv.QUOTE_NONNUMERIC, **BACKSLASH), ANY, {}),
    "mysql tabs": (by_python(delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None, **BACKSLASH), ANY, {}),
    "python escapes": (by_python(**BACKSLASH), ANY, {}),
    "apostrophes": (by_python(quotechar="'"), ANY, {"quote": "'"}),
    "carets": (by_python(escapechar="^", doublequote=False), [*ANY, "^"], {"escape": "^"}),
    "unquoted tabs": (unquoted("\t"), PLAIN, {}),
    "unquoted bars": (unquoted("|"), PLAIN, {}),
    "unquoted commas": (unquoted(","), PLAIN, {"quote": ""}),
}


@pytest.mark.parametrize("seed", slow_after(2, range(4)))
@pytest.mark.parametrize("writer", WRITERS)
def test_any_writer_is_read_back_wherever_the_file_is_cut(bench, monkeypatch, writer, seed):
    monkeypatch.setattr(records, "BLOCK_RECORDS", 4)
    (write, letters, options), rng = WRITERS[writer], random.Random(f"{writer} {seed}")
    rows = [(n, *("".join(rng.choices(letters, k=rng.randint(1, 5))) for _ in "st")) for n in range(40)]
    bench.write("a", write([("n", "s", "t"), *rows]))
    assert bench.read("csv", SCHEMA, settings=small_cuts(rng) if seed else {}, **options) == rows
    assert bench.rejected().empty


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('n,s\n1,"C:\\dir\\"\n2,"\\\\host\\new"\n3,D:\\\n', ["C:\\dir\\", "\\\\host\\new", "D:\\"]),
        ('n,s\n1,"{""a"":""x\\""y""}"\n', ['{"a":"x\\"y"}']),
        ('n,s\n1,"said \\"hi\\""\n2,C:\\temp\\\n3,"a,\\\\"\n', ['said "hi"', "C:\\temp\\", "a,\\"]),
        ('n,s\n1,"a\\"b"\n2,\\N\n3,"\\\\N"\n', ['a"b', None, "\\N"]),
        ("n\ts\n1\ta\\\\b\\nc\n2\t\\N\n", ["a\\b\nc", None]),
        ('n,s\n1,"C:\\dir\\"\n2,"a\\"b"\n', ["C:\\dir\\", 'a"b']),
        ('n\ts\n1\t"open\n2\t"whole"\n3\t"Al" Smith\n4\t27"\n', ['"open', '"whole"', '"Al" Smith', '27"']),
        ('n\ts\n1\t"open\n2\t27"\n', ['"open', '27"']),
        ('n\ts\n1\t"open\n2\tplain\n', ['"open', "plain"]),
        ('n\ts\n1\tplain\n2\t"open\n', ["plain", '"open']),
        ('n\ts\n1\t"one\ntwo"\n2\t"whole"\n', ["one\ntwo", "whole"]),
        ('n;s\n1;"one\ntwo; three"\n', ["one\ntwo; three"]),
    ],
)
@pytest.mark.parametrize("schema", ["n int, s varchar", None], ids=["given", "inferred"])
@pytest.mark.slow
def test_the_file_shows_how_it_is_quoted(bench, schema, text, values):
    bench.write("a", text)
    assert bench.read("csv", schema) == list(enumerate(values, 1))
    assert bench.rejected().empty


@pytest.mark.parametrize(
    ("text", "option", "value", "values"),
    [
        ('s,t\na,"\\\\x\\"\nb,"\\"c"\n', "escape", "", ["\\\\x\\"]),
        ('s,t\na,"\\\\x""y"\nb,"\\"c"\n', "escape", "\\", ['\\x"y', '"c']),
        ('s\tt\na\t"b\nc\td"\n', "quote", "", ['"b', 'd"']),
        ('s\tt\na\t"b\nc\td"\n', "quote", '"', ["b\nc\td"]),
        ('s,t\n1,"b\n2,d"\n3,"Al" Smith\n', "quote", "", ['"b', 'd"', '"Al" Smith']),
    ],
)
def test_quoting_that_has_two_readings_names_the_option(bench, text, option, value, values):
    bench.write("a", text)
    with raises("READ_FAILED", f"(?s)in/a is ambiguous.*{option}="):
        bench.read("csv", "t varchar")
    bench.read("csv", "t varchar", **{option: value})
    assert bench.values() == values


@pytest.mark.parametrize("options", [{"quote": "ab"}, {"escape": "\n"}, {"quote": ";", "delimiter": ";"}, {"quote": 1}])
def test_a_quote_or_escape_is_one_character(bench, options):
    with raises("INVALID_ARGUMENT", "is one ASCII character"):
        bench.start("csv", SCHEMA, **options)


@pytest.mark.parametrize(
    ("delimiter", "late", "values"),
    [
        (",", '1,"a \\"b\\""\n2,"27\\", black"\n3,"x \\"y\\"\nz"\n', ['a "b"', '27", black', 'x "y"\nz']),
        ("\t", '1\t"open\n2\t27"\n3\t"one\ntwo"\n4\t"Al" S\n', ['"open', '27"', "one\ntwo", '"Al" S']),
    ],
)
@pytest.mark.parametrize("task_size", [7, 10**6])
def test_quotes_that_first_come_far_into_a_file_are_read(bench, monkeypatch, delimiter, late, values, task_size):
    monkeypatch.setattr(csv_reader, "SMALL_BYTES", 20)
    bench.write("a", f"n{delimiter}s\n" + f"0{delimiter}a\n" * 6 + late)
    assert bench.read("csv", "n int, s varchar", settings={"task_size": task_size})[6:] == list(enumerate(values, 1))


@pytest.mark.parametrize("text", ['n\ts\n1\t"one\ntwo\nthree"\n', "n\ts\n0\ta\\\tb\n1\tone\\\ntwo\\\nthree\n"])
def test_a_field_of_several_lines_is_not_taken_while_it_is_half_written(bench, text):
    ssc = bench.start("csv", "n int, s varchar")
    for byte in text.encode():
        bench.append("a", [byte])
        ssc.step()
    assert bench.rows()[-1] == (1, "one\ntwo\nthree")
    assert bench.rejected().empty


def test_rows_within_a_field_of_a_standard_file_are_one_value_with_a_warning(bench, caplog):
    bench.write("a", 'n,s\n1,"a\n2,b"\n')
    assert bench.read("csv", "n int, s varchar") == [(1, "a\n2,b")]
    assert 'look like rows, and is read as one value. Pass quote=""' in caplog.text


@pytest.mark.parametrize("schema", ["n int, s varchar", "n varchar, s varchar", None])
@pytest.mark.parametrize("cuts", [{}, {"task_size": 5}])
def test_a_header_that_is_repeated_is_no_row(bench, schema, cuts):
    bench.write("a", '\ufeffn,s\n1,a\nn,s\n2,n\n\ufeffn,s\r\n3,s\r\n"n","s"\n4,d\nn,s')
    assert [(int(n), s) for n, s in bench.read("csv", schema, settings=cuts)] == list(enumerate("ansd", 1))
    assert bench.rejected().empty
    assert schema or bench.values() == [1, 2, 3, 4]


@pytest.mark.parametrize(("kind", "values"), [("int", [1, 2, 3]), ("varchar", ["1", "n", "2", "3"])])
def test_in_one_column_of_text_its_name_is_a_value(bench, kind, values):
    bench.write("a", "n\n1\nn\n2\n\ufeffn\n3\n")
    bench.read("csv", f"n {kind}")
    assert bench.values() == values
    assert bench.rejected().empty


def test_a_second_header_in_another_order_stops_the_job(bench):
    bench.write("a", "n,m\n1,2\nm,n\n4,3\n")
    with raises("READ_FAILED", r"(?s)second header.*file of its own"):
        bench.read("csv", "n int, m int")
    bench.write("b", "n,m\n1,2\n"), bench.write("c", "m,n\n4,3\n")
    assert bench.read("csv", "n int, m int", skipFiles="a") == [(1, 2), (3, 4)]


def test_a_byte_order_mark_in_mid_file_is_no_part_of_a_value(bench):
    bench.write("a", "\ufeffa,1\nb,2\n\ufeffc,3\n")
    assert bench.read("csv", "s varchar, n int", header=False) == [("a", 1), ("b", 2), ("c", 3)]


@pytest.mark.parametrize(
    ("schema", "columns", "row"),
    [
        (None, ["B_1", "n", "b", "n_1"], (1, 2, 3, 4)),
        ("b int", ["b"], (3,)),
        ("B int", ["B"], (1,)),
        ("B int, b int", ["B", "b_1"], (1, 3)),
        ("n int, n_1 int", ["n", "n_1"], (2, 4)),
    ],
)
def test_a_name_that_the_header_has_twice_is_two_columns(bench, schema, columns, row):
    bench.write("a", "B,n,b,n\n1,2,3,4\n")
    assert bench.read("csv", schema) == [row]
    assert bench.stream.columns == columns
