"""A clean file, saved again as people save it, gives the same rows or a message that names the cause."""

import json
import re
from datetime import date

import pytest

from tests.errors import raises

SCHEMA = "order_id bigint, city varchar, price double, day date"
CLEAN = "order_id,city,price,day\n1,Köln,1234.5,2024-01-05\n2,Oslo,,2024-02-17\n3,,0.25,2024-03-09\n"
ROWS = [(1, "Köln", 1234.5, date(2024, 1, 5)), (2, "Oslo", None, date(2024, 2, 17)), (3, None, 0.25, date(2024, 3, 9))]
LINES = "".join(
    json.dumps(dict(zip(["order_id", "city", "price", "day"], row, strict=True)), default=str) + "\n" for row in ROWS
)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def dated(text, locale):
    return re.sub(r"(\d{4})-(\d\d)-(\d\d)", locale, text)


def of_any_format(text):
    return {
        "bom": "\ufeff" + text,
        "crlf": text.replace("\n", "\r\n"),
        "cr": text.replace("\n", "\r"),
        "no last newline": text.rstrip(),
        "empty lines": "\n" + text.replace("\n", "\n\n \n"),
        "letter case": text.replace("city", "CITY", 1).replace("day", "Day", 1),
        "day first": dated(text, r"\3/\2/\1"),
        "month first": dated(text, r"\2/\3/\1"),
        "dotted dates": dated(text, r"\3.\2.\1"),
    }


CSVS = {
    **of_any_format(CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "groups": GERMAN.replace("1234", "1.234"),
    "quoted commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "declared": "sep=|\n" + CLEAN.replace(",", "|"),
    "title": "Orders, first quarter\n\n" + CLEAN,
    "padded title": "Orders;;;\nExported:;2024-04-01;;\n;;;\n" + GERMAN + ";;;\n",
    "spaces": CLEAN.replace(",", ", ").replace("Oslo", '"Oslo"'),
    "header in words": CLEAN.replace("order_id", " Order ID "),
    "last delimiter": CLEAN.replace("\n", ",\n"),
    "last delimiter in rows alone": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "NA": CLEAN.replace("Oslo,", "Oslo,NA"),
}
VARIANTS = {**{("csv", k): v for k, v in CSVS.items()}, **{("json", k): v for k, v in of_any_format(LINES).items()}}


@pytest.mark.parametrize("schema", [SCHEMA, None], ids=["given", "inferred"])
@pytest.mark.parametrize(("format", "variant"), VARIANTS)
def test_a_variant_gives_the_clean_rows(bench, format, variant, schema):
    bench.write("a", VARIANTS[format, variant])
    assert bench.read(format, schema) == ROWS
    assert bench.rejected().empty


def test_files_saved_in_different_ways_may_be_mixed(bench):
    quoted = "\n".join(",".join(f'"{field}"' for field in line.split(",")[::-1]) for line in CLEAN.splitlines())
    for name, text in enumerate([CLEAN, GERMAN, CSVS["month first"], CSVS["day first"], quoted]):
        bench.write(str(name), text)
    assert bench.read("csv", SCHEMA) == ROWS * 5


@pytest.mark.parametrize(
    ("data", "cause", "options", "row"),
    [
        ("x,d\n1,01/02/2024\n", "day or the month first", {"timestampFormat": "%d/%m/%Y"}, (1, date(2024, 2, 1))),
        ("x;d\n1.234;2024-01-02\n", "a thousands mark", {"decimal": ","}, (1234, date(2024, 1, 2))),
        ('x,d\n"1,234",2024-01-02\n', "a thousands mark", {"decimal": "."}, (1234, date(2024, 1, 2))),
        ("1,2024-01-02\n", "header", {"header": False}, (1, date(2024, 1, 2))),
    ],
)
@pytest.mark.parametrize("schema", ["x double, d date", None], ids=["given", "inferred"])
def test_an_ambiguous_file_names_the_option_that_settles_it(bench, schema, data, cause, options, row):
    bench.write("a", data)
    with raises("READ_FAILED" if schema else "MISSING_SCHEMA", f"(?s)in/a .*{cause}.*{next(iter(options))}="):
        bench.read("csv", schema)
    assert bench.read("csv", schema, **options) == [row]


def test_a_stray_value_does_not_decide_how_the_others_are_read(bench):
    bench.write("a", "x,s\n" + "1.234,a\n" * 20 + '"1,5",b\n')
    with raises("READ_FAILED", "decimal="):
        bench.read("csv", "x double, s varchar")


def test_data_above_the_header_is_not_taken_for_a_title(bench):
    bench.write("a", "1,a\nn,s\n2,b\n")
    with raises("READ_FAILED", r"(?s)above its header that looks like data.*skipRows"):
        bench.read("csv", "n int, s varchar")
    assert bench.read("csv", "n int, s varchar", skipRows=1) == [(2, "b")]


def test_ragged_lines_do_not_move_the_header(bench):
    bench.write("a", "a,b\n1,2\n3,4,5\n6,7,8\n")
    assert bench.read("csv") == [(1, 2)]
    assert len(bench.rejected()) == 2


def test_a_header_may_leave_its_index_column_unnamed(bench):
    bench.write("a", ",s\na,x\nb,y\n")
    assert bench.read("csv") == [("a", "x"), ("b", "y")]
    assert bench.stream.columns == ["column0", "s"]


def test_a_column_named_twice_is_not_guessed(bench):
    bench.write("a", "n,n\n1,2\n")
    with raises("READ_FAILED", r"(?s)2 columns named 'n'.*the next 'n_1'"):
        bench.read("csv", "n int")
    assert bench.read("csv", "n_1 int, n int") == [(2, 1)]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be", "utf-32", "utf-8-sig"])
def test_the_encoding_option_decodes(bench, encoding):
    bench.write("a", CLEAN.encode(encoding))
    assert bench.read("csv", encoding=encoding, settings={"task_size": 30}) == ROWS


def test_null_words_are_text_in_a_text_column_unless_named(bench):
    bench.write("a", 's,t,n\nNA,"",NA\n?,,?\n')
    assert bench.read("csv", "s varchar, t varchar, n int", nullValues="?") == [("NA", "", None), (None, None, None)]


def test_a_timestamp_format_keeps_the_zone(bench):
    bench.write("a", "t\n05/Jan/2024:10:00:00 +0200\n2024-01-05 08:00\n")
    rows = bench.read("csv", "t timestamp", timestampFormat="%d/%b/%Y:%H:%M:%S %z")
    assert [str(moment) for (moment,) in rows] == ["2024-01-05 08:00:00"] * 2


def test_a_quote_that_seems_open_to_the_end_does_not_hide_the_header(bench):
    bench.write("a", '"s","n"\n"x,""y""\n",6\n')
    assert bench.read("csv") == [('x,"y"\n', 6)]


def test_rows_of_only_delimiters_are_not_skipped_in_silence(bench, caplog):
    bench.write("a", "n,s\n\n1,a\nx,b\n")
    assert bench.read("csv", "n int, s varchar") == [(1, "a")]
    assert "only delimiters" not in caplog.text
    bench.write("b", "n,s\n,\n2,b\n")
    assert bench.read("csv", "n int, s varchar") == [(1, "a"), (2, "b")]
    assert "only delimiters" in caplog.text


def test_a_header_is_never_passed_over_as_a_title(bench):
    bench.write("names/a", "name,city\nal,Paris,\nbo,Rome,\n")
    assert bench.read("csv", path=bench.folder / "names") == [("al", "Paris"), ("bo", "Rome")]
    bench.write("short/a", "id,name,note\n1,a\n2,b\n3,c,x\n4,d\n")
    assert bench.context().fileStream(bench.folder / "short", "csv", header=True).columns == ["id", "name", "note"]


@pytest.mark.parametrize(
    ("options", "rows"),
    [({"skipRows": 0, "delimiter": "|"}, [("a (b; c)",), ("d (e; f)",)]), ({"skipRows": 1}, [("d (e", "f)")])],
)
def test_a_line_that_may_be_a_title_or_the_header_needs_an_option(bench, options, rows):
    bench.write("a", "agent\na (b; c)\nd (e; f)\n")
    with raises("MISSING_SCHEMA", "skipRows=1"):
        bench.read("csv")
    assert bench.read("csv", **options) == rows


def test_a_format_with_no_year_is_refused(bench):
    bench.write("a", "t\nMay 01 10:00\n")
    with raises("INVALID_ARGUMENT", r"(strptime\(.*\))") as caught:
        bench.start("csv", "t timestamp", timestampFormat="%b %d %H:%M")
    call = re.search(r"strptime\(.*\)", str(caught.value))[0]
    assert bench.read("csv", "t varchar", then=lambda rows: rows.select(f"{call}::date")) == [(date(2026, 5, 1),)]
