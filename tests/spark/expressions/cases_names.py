"""Columns whose names are words of SQL."""

_WORDS = """
key value timestamp offset partition date time end start order group count type text values user index row rows
first last left range comment year month day hour limit interval language format desc default table map array
to current window filter add set update delete show use cache status
""".split()  # noqa: SIM905
SCHEMA = ", ".join(f"`{word}` int" for word in _WORDS if word != "window") + ", window struct<start:int,end:int>"
ROWS = [(*[1] * (len(_WORDS) - 1), (1, 2))]
CASES = [
    f"e({form.format(word)!r})"
    for word in _WORDS
    for form in ["{}", "CAST({0} AS STRING) AS {0}", "{0} IS NULL OR {0} = coalesce({0}, {0})"]
]
CASES += [f"e({text!r})" for text in ["window.start", "window.end - 1", "timestamp - 1", "date * 2", "(window).end"]]
