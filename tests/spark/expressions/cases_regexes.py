"""Regular expressions, above all where RE2 or Python would read them differently from Java."""

from tests.spark.expressions.listing import lines

SCHEMA = "s string"
_TEXTS = [
    "ab 12,cd-3.x",
    " a,b,,c ",
    "",
    "aaa",
    "\xc9t\xe9 \u212a k\u65e5",
    "a1\n",
    "a\rb\x0bc\r\n\nd",
    "[a]|$5\\",
    None,
]
ROWS = [(text,) for text in _TEXTS]
_PATTERNS = r"""
    , \s+ \W+ \d* . \. \|
    ^a ^ $ \d$ (?m)^\w (?m)\w$ (?s)a. (?i)É|K (?i:A)b \b \b\w \B. [-.] [^\w\s] [\W\d]
    [^\W\d] []a] [a-c&] \p{L}+ \p{Lu}(?=\p{Ll})
    \p{Punct} \P{Alpha} (?<=a)\w (?!a)\w (a)\1 a++a (?>a|ab)\s a|b| a*? |a (a*)* a{2} \Q|$\E
    \x41|\u00e9 \\ \$\d \Z a\z (?<n>a)\k<n>
"""
UNSUPPORTED = [f"F.split('s', {each!r})" for each in ["[a-z&&[^b]]", "(?x)a b", r"\R", "(?<=a+)b", r"\p{IsLatin}"]]
UNSUPPORTED += ["F.regexp_replace('s', c('s'), 'x')"]
CASES = [
    *UNSUPPORTED,
    *(f"F.split('s', {each!r})" for each in [*_PATTERNS.split(), " ", ""]),
    *(f"F.regexp_replace('s', {each!r}, '<$0>')" for each in [*_PATTERNS.split(), ""]),
    *(f"F.split('s', {each!r}, {limit})" for each in [",", "[, ]", "", "a*"] for limit in [0, 1, 2]),
    *lines(
        r"""
        regexp_extract('s', r'(\d+)', 1) | regexp_extract('s', r'(\w)(\d)?', 2) | regexp_extract('s', r'\w+$', 0)
        regexp_extract('s', r'(?<=,)(\w+)', 1) | regexp_extract_all('s', F.lit(r'(\w)(\d)?'), 2)
        regexp_extract_all('s', F.lit(r'(\w*)')) | regexp_count('s', F.lit('a')) | regexp_substr('s', F.lit(r'\d+'))
        regexp_replace('s', r'(\w)(\d)?', r'$2\$$1\\{') | regexp_replace('s', '(?<x>a)', '${x}$12')
        col('s').rlike('^a') | regexp_replace('s', ',', r'\n') | rlike('s', F.lit(r'\d$')) | regexp('s', F.lit('a'))
        col('s').rlike('') | regexp_like('s', F.lit('(?i)k')) | expr(r"s RLIKE '\\d'")
        expr(r"regexp_extract(s, '(\\d)')") | expr("split(s, ',')[0]")
        """,
        "F.",
    ),
]
