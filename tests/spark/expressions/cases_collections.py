"""Arrays, maps, structs, and choosing among values."""

from tests.spark.expressions.listing import lines

_OF_ARRAYS = (
    "size cardinality array_size array_min array_max array_distinct array_compact reverse sort_array array_sort"
)
UNSUPPORTED = ["F.array_sort('a', lambda x, y: y - x)", "F.struct('i', 'i')"]
CASES = [
    *UNSUPPORTED,
    *(f"F.{name}('{of}')" for name in _OF_ARRAYS.split() for of in "aw"),
    *(f"F.{name}('p')" for name in ["size", "map_keys", "map_values", "map_entries"]),
    *(f"F.{name}('a', {of})" for name in ["array_contains", "array_position", "array_remove"] for of in [3, 1.0, None]),
    *(f"F.{name}('a', c('r.u'))" for name in ["array_contains", "array_position", "array_remove", "array_append"]),
    *(
        f"F.{name}('a', {of})"
        for name in ["array_union", "array_intersect", "array_except", "arrays_overlap", "concat"]
        for of in ["F.array('r.u', F.lit(3))", "F.when(c('id') > 0, F.array(F.lit(-1), 'l'))"]
    ),
    *(f"F.{name}('a', F.lit({at}))" for name in ["element_at", "try_element_at", "get"] for at in [0, 2, -1, -3]),
    *(f"F.slice('a', {start}, {count})" for start, count in [(1, 2), (2, 9), (-2, 1), (-3, 2), (0, 1), (1, 0), (5, 1)]),
    *lines(
        """
        array('i', 'l') | array(['s', 's']) | array() | array('i', F.lit(None)) | array('i', 'a') | array('m', 'd')
        struct('i', 's') | struct(c('i').alias('k'), F.lit(1), c('i') + 0, 'r.u', c('r')['v']) | struct(['b', 'a'])
        struct(c('i').cast('long'), F.upper('s')) | struct('r.*') | named_struct(F.lit('k'), 'i', F.lit('j'), 's')
        create_map(F.lit('k'), 'i', F.lit('j'), 'l') | create_map('s', 'i') | create_map('id', 's', F.lit(1), 's')
        create_map([F.lit(1), 's']) | create_map() | create_map('i') | map_from_arrays('a', 'w') | element_at('p', 'a')
        map_from_entries(F.map_entries('p')) | map_from_entries(F.array('r')) | map_contains_key('p', 'a')
        map_concat('p', F.create_map(F.lit('z'), 'id')) | try_element_at('p', 's') | element_at('p', F.lit('q'))
        str_to_map(F.lit('a:1,b,c:2:3')) | str_to_map('s', F.lit(' '), F.lit('l')) | array_contains('w', 'a')
        array_contains('a', '3') | array_contains(F.split('s', ' '), 'Hello') | array_prepend('w', 'q')
        sort_array('a', False) | sort_array(F.array('r', F.struct(F.lit(1).alias('u'), c('n').alias('v'))))
        sort_array(F.array('d', F.lit(1.0))) | flatten(F.array('a', 'a')) | flatten(F.array(F.array('i'), F.array('y')))
        array_repeat('s', 2) | array_repeat('i', c('id') - 1) | array_join('w', '-') | array_join('w', '', '?')
        array_join('a', ',') | arrays_zip('a', 'w') | arrays_zip('a', F.array('i')) | sequence('id', F.lit(2))
        sequence(F.lit(0), 'id', F.lit(2)) | sequence(F.lit(3), 'id', F.lit(-2)) | sequence('dt', F.date_add('dt', 2))
        transform('a', lambda x: x + 1) | transform('w', lambda x, i: F.concat(x, i)) | filter('a', lambda x: x > 1)
        filter('a', lambda x, i: i > 0) | exists('a', lambda x: x > 3) | forall('a', lambda x: x > 1)
        transform('a', lambda x: F.transform('a', lambda y: x * y)) | transform('a', lambda x: F.array_remove('a', x))
        transform('a', lambda x: F.round(F.sqrt(x), 2)) | transform('w', lambda x: F.to_json(F.struct(x.alias('k'))))
        aggregate('a', F.lit(0), lambda t, x: t + x) | reduce('w', F.lit(0), lambda t, x: t + F.length(x), lambda t: -t)
        aggregate('a', F.lit(0.5), lambda t, x: t + x, lambda t: F.lit(1))
        aggregate('a', F.lit(0), lambda t, x: t / x) | zip_with('a', 'w', lambda x, y: F.concat_ws(':', x, y))
        map_filter('p', lambda k, v: v > 1) | transform_keys('p', lambda k, v: F.upper(k))
        transform_values('p', lambda k, v: v * 2.0) | transform_keys('p', lambda k, v: F.lit(1)) | coalesce('r.u', 'l')
        coalesce('s', F.lit('-')) | nvl('r.u', 'y') | ifnull('s', F.lit('-')) | nvl2('r.u', 's', F.lit('-'))
        nullif('i', F.lit(0)) | nullif('n', F.lit('0')) | nullif('i', F.lit(7.0)) | isnan('d') | isnan('i') | isnan('n')
        isnull('s') | isnotnull('a') | nanvl('d', 'f') | nanvl('d', F.lit(None)) | equal_null('r.u', 'i')
        greatest('i', 'r.u', 'd') | least('i', 'r.u', 'm') | greatest('s', 'n') | least('dt', 'ts') | greatest('i', 'n')
        greatest('i') | typeof('p') | assert_true('b') | assert_true(c('id') < 3, 'big')
        when(c('id') > 3, F.raise_error('no')).otherwise('yes') | call_function('upper', 's') | nullifzero('d')
        zeroifnull('m') | greatest('a', F.array(F.lit(3), 'i')) | array_max(F.array('d', 'f'))
        """,
        "F.",
    ),
    *lines("""
        e('if(b, i, d)') | e('map(1, s)[1]') | e('transform(a, x -> x * 2)') | e('aggregate(a, 0, (t, x) -> t + x)')
        e('struct(i AS k, s)') | e('array(1, 2.5)') | e('element_at(w, 1)') | e('named_struct("k", i).k')
    """),
]
