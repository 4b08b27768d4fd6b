"""Random numbers of every size, for the last digit of casts and of decimal arithmetic."""

import random
from decimal import Decimal

_random = random.Random(18)


def _decimal(precision, scale):
    digits = _random.randint(1, precision)
    return Decimal(f"{_random.choice('+-')}{_random.randrange(1, 10**digits)}e-{scale}")


def _double(widest):
    return float(f"{_random.uniform(-10, 10):.{_random.randint(0, 17)}f}e{_random.randint(-widest, widest)}")


SCHEMA = "d double, e double, f float, m decimal(12,4), k decimal(18,2), w decimal(38,18), z decimal(9,9), l bigint"
ROWS = [
    (
        _double(9),
        _double(300),
        _double(9),
        *(_decimal(*size) for size in [(12, 4), (18, 2), (30, 18), (9, 9)]),
        int(_decimal(18, 0)),
    )
    for _ in range(40)
]
_CASTS = {"string": "demkwzl", "float": "demkwzl", "double": "fmkwzl"}
CASES = [
    *(f"c('{name}').cast('{kind}')" for kind, names in _CASTS.items() for name in names),
    *(f"c('{name}').try_cast('{kind}')" for name in "dfmw" for kind in ["decimal(12,3)", "int"]),
    *(f"c('{name}').try_cast('timestamp')" for name in "dfm"),
    *(f"(c('{a}') {sign} c('{b}')).cast('string')" for a, b in ["mk", "km", "wm", "zz", "lm", "df"] for sign in "-*/%"),
    *["c('w') > c('k')", "c('m') / 7", "c('k') * 0.1", "c('e').cast('string').cast('double') == c('e')"],
    "F.when(c('f').between(-1e7, 1e7), c('f')).cast('string')",  # Java before 19 prints more digits of larger floats.
    "c('d') / c('f') / c('m') / c('k') / c('l') / c('z') % c('d')",
]
