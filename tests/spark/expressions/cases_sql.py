"""Expressions in Spark SQL."""

_TEXTS = r"""
1; -1; - 1; +1; 2147483648; -2147483648; 9223372036854775808; 1.50; .5; 1e3; 1.5E-2; 1L; 1S; 1Y; 1D; 1.5F; 1.5BD; -1.5
'a'; "a"; 'it\'s'; 'it''s'; 'a' 'b'; 'a\tb\\c\d\%\u00e9'; r'a\d'; X'1F'; TRUE; null; '\101\0\Z\b\f\a\v'
DATE '2020-01-02'; TIMESTAMP '2020-01-02 03:04:05'; TIMESTAMP_NTZ '2020-01-02 03:04:05.5'; DATE 'x'; date('2020-01-02')
i; `i`; I; r.u; `r`.`v`; p['a']; p.a; a[0]; a[id]; a[1 - 1]; r['u']; array(r)[0].u; i AS k; i k; i + 1 AS `a b`; (i)
i + y * 2; (y + 1) * 2; y - -1; -y; +y; y / 2; y % 2; y div 2; m div 0.3; l div y; d div 2; y * 1.5; m * 1.5; f * 1.5
~y; y & 5; y | 5; y ^ 5; y << 2; y >> 1; s || n; s || i || 'x'; y + 1 || 'x'; 1 + 2 * 3 - 4; y | 1 & 2; y & 1 = 1
i = 7; i == 7; i != 7; i <> 7; i <=> NULL; i >= 0 AND b; NOT b OR i < 0; !b; NOT i = 7; i = 7 = b
i IS NULL; i IS NOT NULL; NOT i IS NULL; b IS TRUE; b IS NOT FALSE; b IS UNKNOWN; i IS DISTINCT FROM 7
i IS NOT DISTINCT FROM 7; i IN (7, 0); i NOT IN (7, NULL); s IN ("", 'x'); i BETWEEN 0 AND 7; i NOT BETWEEN 0 AND 7
(i, y) IN ((7, 3)); s LIKE 'H%'; s NOT LIKE 'H%'; s ILIKE 'h%'; s LIKE '%!%%' ESCAPE '!'; s LIKE '%\%%'; s LIKE n
s LIKE ANY ('H%', '%c '); s LIKE ALL ('H%', '%d'); s RLIKE '\\d+'; s REGEXP '^H'; s NOT RLIKE '^H'; like(s, 'H%')
CASE WHEN i > 0 THEN 'p' WHEN i < 0 THEN 'n' END; CASE y WHEN 3 THEN 1.5 ELSE 0 END; if(b, 1, 2); IF(b, i, NULL)
CAST(i AS STRING); CAST(x AS STRING); cast(n as int); TRY_CAST(n AS INT); i::double; CAST(i AS LONG) + 1
CAST(d AS DECIMAL); CAST(d AS DECIMAL(8, 2)); CAST(a AS ARRAY<STRING>); CAST(r AS STRUCT<k: LONG, `l m` STRING>)
CAST(i AS TIMESTAMP); CAST(ts AS TIMESTAMP_NTZ); CAST(i AS FLOAT); CAST(y AS BYTE); CAST(i AS TEXT); CAST(r.u AS STRING)
string(i); int(m); double(n); boolean(i); timestamp(dt); bigint(ts); CAST(CAST(y AS STRING) AS INT); CAST(1 AS STRING)
INTERVAL 1 DAY; INTERVAL 90 MINUTES; INTERVAL '2' HOUR; INTERVAL '1 hour'; INTERVAL '1 day 2 hours'; INTERVAL 2 WEEKS
INTERVAL 1 HOUR 30 MINUTES; INTERVAL -5 SECONDS; INTERVAL 1.5 SECONDS; INTERVAL 500 MILLISECONDS
INTERVAL '1 02:03:04.5' DAY TO SECOND; INTERVAL '02:03' HOUR TO MINUTE; INTERVAL 1 MONTH 1 DAY; INTERVAL 1 FORTNIGHT
ts + INTERVAL 1 HOUR; ts - interval 10 minutes; dt + INTERVAL 1 DAY; dt - INTERVAL 1 HOUR; dt + INTERVAL 1 MONTH
ts + INTERVAL 1 YEAR; ntz - INTERVAL '1-1' YEAR TO MONTH; ts + INTERVAL '1 month 1 day'; ts + INTERVAL 1 DAY * y
ts + INTERVAL 1 DAY - INTERVAL 1 HOUR; ts + INTERVAL 1 DAY + INTERVAL 1 HOUR; ts - INTERVAL 1 DAY; ts - ntz; ts - dt
ts >= ntz AND ts <= ntz + interval 1 hour; CAST(INTERVAL 14 MONTHS AS STRING); INTERVAL 1 HOUR / INTERVAL 1 MINUTE
ts - TIMESTAMP '2021-03-13 12:00:00'; CAST(ts AS STRING); CAST(ts AS DATE); dt < ts; ts > '2021-03-14 05:00:00'
upper(s); UPPER(s); coalesce(i, 0); hour(ts); substring(s, 2, 3); substring(s FROM 2 FOR 3); substr(s, 2); left(s, 2)
trim(s); trim(BOTH 'H' FROM s); trim(LEADING FROM s); position('o' IN s); extract(YEAR FROM dt); struct(i, s AS t)
named_struct('k', i); array(1, 2); map('k', i); (i, s); struct(r.*); timestampadd(HOUR, 1, ts); mod(y, 2)
transform(a, v -> v + 1); transform(a, (v, k) -> v * k); transform(a, i -> transform(a, j -> i + j + y))
transform(array(r), e -> e.u); filter(a, v -> v > 1); exists(a, v -> v > 2); current_date IS NULL; isnull(i)
sum(y) / count(i) / sum(h) / count(n) / sum(m); CAST(max(x) AS STRING); CAST(min(n) AS INT) / 2
ts - ntz + INTERVAL 1 DAY > INTERVAL 23 HOURS; CAST(i AS VARCHAR(3)); y > 1 AND sum(y) OVER () / y > 1
count(*); count(1); COUNT(DISTINCT b); sum(y) + 1; sum(y) FILTER (WHERE b); first(a[0]) IGNORE NULLS
sum(y) OVER (PARTITION BY b ORDER BY id); row_number() OVER (ORDER BY id DESC); sum(y) OVER ()
sum(y) OVER (ORDER BY i NULLS LAST ROWS BETWEEN 1 PRECEDING AND CURRENT ROW); row_number(); i /* why */ + 1 -- not
count(*) OVER (ORDER BY id RANGE 2 PRECEDING); i +; nothing(i); upper(); i, y; 'a; upper(DISTINCT s)
"""
SETTINGS = [{}]
CASES = [f"e({text!r})" for line in _TEXTS.strip().splitlines() for text in line.split("; ")]
CASES += [
    "F.sum('y').over(Window.partitionBy('b').orderBy(c('id').desc()))",
    "F.sum('y').over(Window.orderBy('id').rowsBetween(-1, 1))",
    "F.sum('y').over(Window.orderBy('id').rangeBetween(Window.unboundedPreceding, Window.currentRow))",
    "F.count('y').over(Window.partitionBy(['b']))",
    "F.row_number().over(Window.orderBy(c('i').asc_nulls_last(), c('id').desc_nulls_first()))",
    "F.row_number().over(Window.partitionBy('b'))",
    "c('i').over(Window.partitionBy('b'))",
]
