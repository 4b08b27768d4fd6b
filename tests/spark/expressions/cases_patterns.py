"""Text read as a time by one of Java's patterns."""

from tests.spark.expressions.listing import lines

SCHEMA = "s string"
_TEXTS = """
    2024-03-05 07:08:09 | 2024-3-5 7:8:9 | 2024-03-05 | 2024-02-30 | 2024-03-05 24:00:00 | 2024-03-05 07:60:00
    20240305 | 2024-03-05T07:08:09.5 | 2024-03-05t07:08:09.123456 | 2024-03-05T07:08:09.123Z
    2024-03-05T07:08:09.123+05:30 | 2024-03-05T07:08:09-0800 | 2024-03-05T07:08:09+01 | 2024-03-05T07:08:09Z
    2024-03-05T07:08:09+1900 | 05/03/2024 08:01 | 5/3/24 | 05/Mar/2024:07:08:09 +0100 | 5 MARCH 2024
    03/05/2024 12:30 AM | 03/05/2024 01:30 pm | 03/05/2024 13:30 PM | 12:30 | 2024-366 | 2023-366 | 2024-11-03 01:30:00
    2024-03-10 02:30:00 | 0001-01-01 | 2024-03-05 07:08:09 x
"""
ROWS = [(text,) for text in [*lines(_TEXTS), " 2024-03-05", "2024-03-05\n", "", None]]
_PATTERNS = """
    yyyy-MM-dd HH:mm:ss | y-M-d H:m:s | yyyy-MM-dd | yyyyMMdd | yyyy-MM-dd'T'HH:mm:ss.SSS | yyyy-MM-dd'T'HH:mm:ss.SSSSSS
    yyyy-MM-dd'T'HH:mm:ss.SSS'Z' | yyyy-MM-dd'T'HH:mm:ss[.SSS][XXX] | yyyy-MM-dd'T'HH:mm:ssX | yyyy-MM-dd'T'HH:mm:ssZ
    yyyy-MM-dd'T'HH:mm:ssXX | dd/MM/yyyy HH:mm | d/M/yy | dd/MMM/yyyy:HH:mm:ss Z | d MMMM yyyy | MM/dd/yyyy hh:mm a
    MM/dd/yyyy HH:mm a | hh:mm | yyyy-DDD | yyyy-MM-dd[ HH:mm:ss] | yyyy-MM-dd kk:mm:ss
"""
SETTINGS = [{}, {"spark.sql.session.timeZone": "America/New_York", "spark.sql.ansi.enabled": "false"}]
CASES = [
    *(f"F.try_to_timestamp('s', F.lit({pattern!r})).cast('string')" for pattern in lines(_PATTERNS)),
    *lines("""
        F.to_timestamp('s', 'dd/MM/yyyy HH:mm') | F.to_date('s', 'yyyy-MM-dd') | F.try_to_date('s', 'd/M/yy')
        F.unix_timestamp('s') | F.to_timestamp_ntz('s', F.lit("yyyy-MM-dd'T'HH:mm:ssX"))
    """),
]
