"""The functions of text and bytes."""

from tests.spark.expressions.listing import lines

_OF_TEXT = """upper lower ucase lcase initcap length char_length character_length octet_length bit_length ascii reverse
    trim ltrim rtrim btrim base64 hex md5 sha sha1 crc32 url_encode hash"""
_ODD = "F.lit('stra\\xdfe \\u0130 \\u039f\\u03a3 \\u03a3 e\\u0301\\xa0\\t\\ufb01n o\\'NEIL-x ')"
UNSUPPORTED = lines(
    "F.format_number('d', F.lit('#.#')) | F.format_string('%e', 'd') | F.hash('a') | F.lpad('x', 5, 'a')"
)
CASES = [
    *UNSUPPORTED,
    *(f"F.{name}('s')" for name in _OF_TEXT.split()),
    *(f"F.{name}({_ODD})" for name in ["upper", "lower", "initcap", "reverse", "trim", "length"]),
    *(f"F.{name}('x')" for name in ["length", "base64", "hex", "md5", "crc32", "hash"]),
    *(f"F.hash('{of}')" for of in ["b", "y", "l", "f", "d", "dt", "ts"]),
    *(f"F.substring('s', {at}, {count})" for at in [0, 2, -3, -13, 50] for count in [3, 0, -1]),
    *(f"F.{name}('s', {width}, {pad!r})" for name in ["lpad", "rpad"] for width in [14, 3, -1] for pad in ["ab", ""]),
    *(f"F.{name}('s', F.lit({count}))" for name in ["left", "right", "repeat"] for count in [2, 0, -1]),
    *(f"F.substring_index('s', ',', {count})" for count in [2, -2, 0, 9]),
    *(f"F.split_part('s', F.lit(','), F.lit({at}))" for at in [2, -1, 0, 9]),
    *(f"F.format_number('{of}', {places})" for of in "dfml" for places in [0, 2]),
    *(f"F.sha2('s', {bits})" for bits in [0, 224, 256, 512]),
    *(f"F.{name}('{of}', '{to}')" for name, of in [("encode", "s"), ("decode", "x")] for to in ["UTF-8", "iso-8859-1"]),
    *lines(
        """
        concat('s', F.lit('!')) | concat('s', 'i', 'd', 'b', 'dt') | concat('x', 'x') | concat('s', 'a') | concat()
        concat_ws('-', 's', 'r.v', 'w', 'i') | concat_ws('', 'w') | concat_ws(',') | concat_ws(',', 'a') | length('d')
        trim('s', F.lit('Hd ')) | ltrim('s', F.lit(' a')) | rtrim('s', F.lit('')) | btrim('s', F.lit('Hd')) | upper('i')
        substring('x', 2, 1) | substring('s', 'y', 'id') | substr('s', F.lit(-4)) | substring('i', 1, 2) | hex('l')
        substring('s', 1, 2147483647) | right('s', F.lit(50)) | left('s', 'r.u') | right('s', 'r.u') | lpad('i', 4, '0')
        instr('s', 'o') | instr('s', '') | instr('s', c('r.v')) | locate('o', 's') | locate('o', 's', 6) | hex('i')
        locate('', 's', 3) | locate('o', 's', 0) | position(F.lit(' '), 's') | position(F.lit('l'), 's', 'r.u')
        translate('s', 'lol,', '12') | translate('s', '', 'x') | replace('s', F.lit('l')) | bin('i') | unhex('n')
        replace('s', F.lit(''), F.lit('x')) | replace('s', F.lit(','), 'r.v') | overlay('s', F.lit('__'), 3)
        overlay('s', 'n', 2, 0) | elt('id', 's', 'n') | levenshtein('s', 'n') | chr('i') | char('h') | hash('s', 'i')
        split_part('s', F.lit(''), F.lit(1)) | substring_index(F.lit('aaaa'), 'aa', 2) | format_number('d', -1)
        format_number(F.lit(0.125), 2) | format_number(F.lit(1.1e22), 1) | format_string('%s: %d%%', 's', 'i')
        format_string('%5s/%-5s/%.2s/%s/%s', 'n', 'n', 's', 'd', 'b')
        format_string('%05d %,d %+d %4d', 'y', 'l', 'h', 'y')
        format_string('%.2f %f %8.1f %,.0f %08.2f', 'd', 'f', 'd', 'd', 'd') | format_string('%.2f', F.lit(1.005))
        printf(F.lit('%2$s %1$s'), 's', 'm') | base64(F.repeat('s', 9)) | unbase64(F.base64(F.repeat('s', 9)))
        unbase64('n') | unbase64(F.lit('YQ')) | url_decode(F.url_encode('s')) | url_decode('s') | md5('i')
        encode('s', 'utf-16be') | contains('s', F.lit('lo')) | startswith('s', 'r.v') | endswith('s', F.lit('d'))
        like('s', F.lit('H%')) | ilike('s', F.lit('h%')) | sha2('s', 1) | unhex(F.hex('s'))
        """,
        "F.",
    ),
    *lines("""
        e('substring(s FROM 2 FOR 3)') | e('lpad(n, 4)') | e('space(id)') | e('len(s)') | e('substr(s, 2)')
        e('trim(TRAILING "d" FROM s)') | e('position("o", s)')
    """),
]
