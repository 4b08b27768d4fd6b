"""The functions of numbers. Libraries differ in the last digit of such as `sin`, so those are compared as floats."""

from tests.spark.expressions.listing import lines

_INEXACT = "cbrt exp expm1 ln log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh"
_TIES = "array(2.675D, 1.005D, 0.285D, -0.5D, 0.125D, 1234.5D, 25.0D, 1e21D, -1e-9D, 0.49999999999999994D, 8.345D)"
UNSUPPORTED = ["F.floor('d', 1)", "F.rand(1) < 1"]
CASES = [
    *UNSUPPORTED,
    *(f"F.{name}('{of}').cast('float')" for name in _INEXACT.split() for of in "df"),
    *(f"F.{name}('{of}')" for name in ["sqrt", "rint", "sign", "signum", "degrees", "radians"] for of in "dm"),
    *(f"F.{name}('{of}')" for name in ["abs", "floor", "ceil", "round", "bround"] for of in "ylfdmn"),
    *(f"F.{name}('{of}', {places})" for name in ["round", "bround"] for of in "hfdm" for places in [1, -1, 3]),
    *(
        f"F.transform(e('{_TIES}'), lambda x: F.{name}(x, {places}))"
        for name in ["round", "bround"]
        for places in [0, 2, -1, 15]
    ),
    *lines(
        """
        ceiling('d') | pow('y', 2) | pow('d', 'y') | power(F.lit(1), 'd') | pow(0, 'y') | log(2.0, 'h').cast('float')
        log(1.0, 'h') | log2(F.lit(8)) | log10(F.lit(1000)) | atan2('d', 'y').cast('float') | hypot('y', F.lit(0))
        pi() | e() | factorial('y') | pmod('i', 3) | pmod('i', -3) | pmod('d', 2) | pmod('m', 'y') | pmod('l', 'h')
        try_divide('i', 'y') | try_divide('m', 'y') | negative('i') | negate('d') | positive('m') | bitwise_not('i')
        bitwiseNOT('y') | shiftleft('i', 2) | shiftright('l', 1) | shiftrightunsigned('i', 1) | round('m', -10)
        round(c('m') / 3, 2) | round(c('i') / 3, 2) | round('l', -2) | bround(F.lit(25), -1) | abs('s') | sqrt('a')
        """,
        "F.",
    ),
    *lines("""
        e('log(h)').cast('float') | e('pow(y, 2)') | e('round(2.5)') | e('round(-0.55, 1)') | e('ceil(0.5)')
        F.rand().between(0, 1).alias('x') | (F.round(F.rand() * 9) % 1).alias('x') | F.length(F.uuid()).alias('x')
        (F.abs(F.randn()) < 99).alias('x')
    """),
]
