"""Aggregates and window functions."""

from tests.spark.expressions.listing import lines

_TWO = "F.when(c('id') < 2, c('y'))"
_W = "Window.orderBy('id')"
CASES = [
    *(f"F.{name}('{of}')" for name in ["sum", "avg", "min", "max"] for of in ["y", "i", "f", "d", "m", "n"]),
    *(f"F.{name}('{of}')" for name in ["count", "min", "max", "first", "last"] for of in ["s", "ts", "b", "w"]),
    *(
        f"F.{name}({of})"
        for name in ["stddev", "std", "stddev_samp", "stddev_pop", "variance", "var_samp", "var_pop"]
        for of in ["F.when(c('id') < 2, c('y'))", "'d'", "F.when(c('id') == 0, 1.5)"]
    ),
    *(
        f"F.{name}({of})"
        for name in ["sum", "avg", "count", "max", "collect_list", "collect_set", "approx_count_distinct", "median"]
        for of in ["F.when(c('id') < 0, c('y'))", "F.when(c('id') < 0, c('m'))"]
    ),
    *(f"F.round(F.{name}({of}), 9)" for name in ["skewness", "kurtosis"] for of in ["'y'", "'d'", "F.lit(1)", _TWO]),
    *(f"F.{name}('b')" for name in ["every", "bool_and", "some", "bool_or", "count_if", "mode"]),
    *(f"F.{name}('h')" for name in ["bit_and", "bit_or", "bit_xor", "mean", "product", "try_sum", "array_agg"]),
    *(f"F.{name}().over(Window.orderBy('b'))" for name in ["rank", "dense_rank", "percent_rank", "cume_dist"]),
    *(f"F.{name}('a')" for name in ["first_value", "last_value", "any_value", "collect_list"]),
    *(f"F.{name}(F.when(c('id') < 2, c('y')), 'h')" for name in ["corr", "covar_pop", "covar_samp"]),
    *(
        f"F.{call}.over({_W})"
        for call in lines("""
            row_number() | ntile(4) | lag('s') | lag('i', 2, 0) | lead('s', 1, 'z') | lag('i', -1) | nth_value('s', 2)
            nth_value(c('r.u'), 2, True) | sum('y') | avg('m') | count('*') | last('r.u', True) | first('r.u')
            collect_list('r.u') | max('s') | approx_count_distinct('b') | ntile(0)
        """)
    ),
    *lines("""
        F.count('*') | F.count(F.lit(1)) | F.count(F.lit(None)) | F.countDistinct('b') | F.count_distinct('b', 'r.u')
        F.sum_distinct(F.abs(c('id') - 2)) | F.sumDistinct('m') | F.sum(F.abs(c('l') / 2).cast('long')) | F.sum('b')
        F.sum(F.lit(2**62)) | F.try_sum(F.lit(2**62)) | F.sum(F.when(c('id') < 4, c('n'))) | F.avg(c('m') / 7)
        F.avg(F.when(c('id') != 3, -c('m'))) | F.approx_count_distinct('s') | F.approxCountDistinct('b', 0.01)
        F.first(F.when(c('id') > 0, c('s')), True) | F.last('s', ignorenulls=True) | F.last_value('s', True)
        F.max_by('s', 'i') | F.min_by('r.u', 'd') | F.max_by('r.u', 'dt') | F.max('p') | F.max('r') | F.min('r')
        F.max(F.struct('b', 'r.u')) | F.min(F.struct('b', 'r.u')) | F.max_by('id', F.struct('b', 'r.v'))
        F.sort_array(F.collect_set('b')) | F.collect_list('r') | F.size(F.collect_set('s')) | F.corr(F.lit(1), 'y')
        F.percentile_approx('y', 0.5) | F.percentile_approx('m', [0.0, 0.2, 0.41, 1.0]) | F.percentile_approx('y', 2.0)
        F.approx_percentile('ts', 0.75, 100) | F.percentile('y', 0.3) | F.percentile('h', [0.25, 0.5]) | F.median('m')
        F.round(F.stddev('h'), 6) | F.round(F.corr('y', 'h'), 9) | F.round(F.avg('y'), 2) | e('mean(y)')
        e('count(*) FILTER (WHERE b)') | e('avg(DISTINCT id div 2)') | F.avg('l') | e('percentile_approx(y, 0.9)')
        e('last(s) IGNORE NULLS') | e('count(1)') | e('percentile_approx(y, array(0.1, 0.9))') | e('count(s, r.u)')
    """),
]
