"""The functions of dates and timestamps, in UTC and in a zone with summer time."""

from tests.spark.expressions.listing import lines

SETTINGS = [{}, {"spark.sql.session.timeZone": "America/New_York", "spark.sql.ansi.enabled": "false"}]
_PARTS = "year quarter month day dayofmonth dayofweek dayofyear weekday weekofyear dayname monthname hour minute second"
_PATTERNS = [
    *["yyyy-MM-dd HH:mm:ss.SSS", "y yy yyy M MM MMM MMMM LLL d dd D DD DDD", "E EEEE a h hh H k kk K KK m s Q QQ QQQ"],
    *["S SS SSSS SSSSSS SSSSSSSSS", "X XX XXX x xx xxx Z", "yyyy-MM-dd'T'HH 'o''clock' '' %d[ mm]", ""],
]
UNSUPPORTED = lines("F.date_format('ts', 'G') | F.date_format('ts', c('s')) | F.to_timestamp('s', 'HH z')")
CASES = [
    *UNSUPPORTED,
    *(f"F.{name}('ts')" for name in [*_PARTS.split(), "last_day", "unix_seconds", "unix_millis", "unix_micros"]),
    *(f"F.date_format('ts', {pattern!r})" for pattern in _PATTERNS),
    *(f"F.date_trunc('{unit}', 'ts')" for unit in ["YEAR", "quarter", "mm", "week", "dd", "hour", "second", "x"]),
    *(f"F.trunc('dt', '{unit}')" for unit in ["yyyy", "MM", "week", "day"]),
    *(f"F.timestamp_add('{unit}', c('id') - 2, 'ts')" for unit in ["month", "DAY", "HOUR"]),
    *(
        f"F.timestamp_diff('{unit}', 'ts', e(\"timestamp'2021-01-14 05:00:00'\"))"
        for unit in ["MONTH", "day", "SECOND"]
    ),
    *(f"F.{name}('{of}')" for name in ["to_date", "to_timestamp", "unix_timestamp"] for of in ["ts", "dt", "ntz", "n"]),
    *(f"F.timestamp_seconds('{of}')" for of in "idm"),
    *lines(
        """
        hour('ntz') | hour('dt') | year('dt') | year(F.lit('2024-03-05 10:00:00')) | hour(F.lit('2024-03-05T10:00:00Z'))
        year('i') | unix_date('dt') | date_from_unix_date('h') | date_add('dt', 1) | dateadd('ts', 'y')
        date_add('dt', 'l') | date_sub('dt', 'h') | datediff('dt', F.lit('2020-01-01')) | date_diff('ts', 'dt')
        add_months('dt', 12) | add_months('dt', 'y') | months_between('ts', F.lit('2020-01-31'))
        months_between('ts', F.lit('2020-01-14'), False) | next_day('dt', 'thu') | next_day('dt', 'x')
        date_format('dt', 'dd/MM/yyyy HH') | date_format('ntz', 'HH:mm') | to_date('ntz', 'yyyy')
        from_unixtime('i') | from_unixtime('h', 'HH:mm') | from_unixtime(c('i') / 1000)
        from_utc_timestamp('ts', 'Asia/Kolkata') | to_utc_timestamp('ts', 'America/Los_Angeles') | to_timestamp('i')
        from_utc_timestamp('ts', 'GMT+1') | from_utc_timestamp('ts', 'PST') | timestamp_millis('i')
        timestamp_micros('i') | timestamp_millis('d') | timestamp_millis(F.lit('12')) | to_timestamp(c('i') / 1000)
        to_date('i') | to_date('ts', 'yyyy') | to_timestamp('ts', 'yyyy') | to_timestamp_ntz('ts')
        to_timestamp_ltz('ntz') | try_to_timestamp('s') | try_to_date('s') | to_unix_timestamp('ts')
        unix_timestamp(c('dt').cast('string'), 'yyyy-MM-dd') | make_date(F.lit(2023), 'id', F.lit(30))
        make_timestamp(F.lit(2023), F.lit(3), F.lit(12), 'id', F.lit(30), F.lit(1.5)) | current_timezone()
        unix_timestamp(F.timestamp_millis('y')) | unix_seconds(F.timestamp_millis('y'))
        make_timestamp(F.lit(2023), F.lit(3), F.lit(1), 'y', F.lit(0), F.lit(60), F.lit('Europe/Paris'))
        extract(F.lit('DOW'), 'dt') | date_part(F.lit('second'), 'ts') | datepart(F.lit('hour'), 'ts')
        current_timestamp().isNull() | now().isNull() | current_date().isNull() | curdate().isNull()
        localtimestamp().isNull() | unix_timestamp().isNull() | expr('to_date(ts)') | expr('unix_timestamp(ts)')
        """,
        "F.",
    ),
]
