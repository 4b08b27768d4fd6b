"""Text read as numbers, truths and times."""

_TEXTS = [
    *["12", " +7\t", "-0", "007", "1.5", "-1.9", "1.", ".5", ".", "", "1e3", "1E-2", "1_000", "0x10", "1,000", "1d"],
    *["2.5F", "300", "2147483648", "9223372036854775808", "123456.789", "1e400", "NaN", "nan", "-inf", "Infinity"],
    *["-nan", "+NaN", "- 1", "true", " Yes ", "N", "t", "0", "on", "2024", "2024-3", "2024-3-5", "2024-03-05T"],
    *["2024-03-05 x", "2024-02-30", "2024/03/05", "20240305", "24-03-05", "2024-03-05 7", "2024-03-05 07:08"],
    *["2024-03-05T07:08:09", "2024-03-05 07:08:09", " 2024-03-05 7:8:9.1234567 ", "2024-03-05T07:08:09.5Z"],
    *["2024-03-05 07:08:09+05:30", "2024-03-05 07:08:09 -0800", "2024-03-05 07:08:09+1", "2024-03-05 07:08:09 UTC"],
    *["2024-07-05 07:08:09 Europe/Paris", "2024-03-05 07:08:09 GMT+2", "2024-03-05 07:08:09 PST", "2024-03-05T07:08Z"],
    *["2024-03-05 07:08:09 Nowhere", "2024-03-05 24:00:00", "2024-03-05 23:59:60", "2024-03-05 07:08:09.", "epoch"],
    *["2024-03-10 02:30:00", "2024-11-03 01:30:00", "2024-03-05", "2024-03-05Z", "0987-06-05 04:03:02"],
]
SCHEMA = "s string"
ROWS = [(text,) for text in [*_TEXTS, None]]
SETTINGS = [{}, {"spark.sql.ansi.enabled": "false", "spark.sql.session.timeZone": "America/New_York"}]
_TYPES = ["boolean", "tinyint", "int", "bigint", "float", "double", "decimal(6,2)", "date", "timestamp_ntz"]
CASES = [
    *(f"c('s').try_cast('{kind}')" for kind in _TYPES),
    *(f"c('s').cast('{kind}')" for kind in ["int", "bigint"]),
    "c('s').try_cast('timestamp').cast('double')",
    "c('s').try_cast('timestamp').cast('string')",
    "c('s').try_cast('timestamp').cast('date')",
    "c('s').try_cast('timestamp').cast('timestamp_ntz')",
    "c('s').try_cast('date').cast('timestamp').cast('long')",
    "c('s').try_cast('timestamp_ntz').cast('timestamp').cast('long')",
]
