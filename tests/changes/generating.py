"""Random queries over the changing tables of the harness.

Every query has the columns `k`, `v` and `w`, a text and two integers, so any can be nested in any other. Whatever picks
rows by an order sorts by all three, and floats are multiples of a quarter, so that each query has one answer.
"""

import itertools
import random

_TABLES = {
    "a": "SELECT k, v, id AS w FROM a",
    "b": "SELECT k, id AS v, w::bigint AS w FROM b",
    "c": "SELECT chr(112 + id::int % 3) AS k, v::bigint AS v, (d * 2)::bigint AS w FROM c",
    "e": "SELECT k, n AS v, id AS w FROM e",
    "tags": "SELECT k, unnest(tags) AS v, w::bigint AS w FROM b",
    "many": "SELECT k, m AS v, m % 2 AS w FROM many",
}
_SIGNS = ["=", "<>", "<", "<=", ">", ">="]
_FRAMES = ["ROWS 1 PRECEDING", "ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING", "ROWS UNBOUNDED PRECEDING"]


def generate(seed):
    """A query, and whether it sorts its rows. It may call `py_plus`, `py_upper` and the vectorised `py_twice`."""
    rng = random.Random(seed)
    maker = _Maker(rng)
    body, ordered = maker.query(rng.choice([1, 2, 2, 3])), rng.random() < 0.2
    text = f"FROM ({body}) ORDER BY {maker.order()}" if ordered else body
    return f"WITH {', '.join(maker.ctes)} {text}" if maker.ctes else text, ordered


class _Maker:
    def __init__(self, rng):
        self.rng, self.pick, self.ctes, self._numbers = rng, rng.choice, [], itertools.count()

    def query(self, depth):
        if depth <= 0:
            return _TABLES[self.pick([*"aaabbbccee", "tags", "many"])]
        kinds = [self.select] * 4 + [self.join] * 4 + [self.group] * 3 + [self.over] * 2
        return self.pick([*kinds, self.comma_join, self.set_operation, self.set_operation, self.top])(depth - 1)

    def source(self, depth):
        """An item of FROM, and its alias. It may be a CTE, which later ones may read again."""
        alias, chance = f"t{next(self._numbers)}", self.rng.random()
        if chance < 0.1 and self.ctes:
            return f"{self.pick(self.ctes).split()[0]} {alias}", alias
        body = self.query(depth)
        if chance < 0.25:
            self.ctes.append(f"c{alias} AS ({body})")
            return f"c{alias} {alias}", alias
        return f"({body}) {alias}", alias

    def number(self, *aliases):
        x, y = (f"{self.pick(aliases)}.{self.pick('vw')}" for _ in "xy")
        computed = [f"{x} + {y}", f"{x} % 2", f"coalesce({x}, 1)", f"py_plus({x}, {y})", f"py_twice({x})"]
        return self.pick([*[x] * 8, *computed])

    def text(self, *aliases):
        k = f"{self.pick(aliases)}.k"
        return self.pick([*[k] * 8, f"coalesce({k}, 'p')", f"lower(py_upper({k}))"])

    def condition(self, *aliases):
        x, other = self.number(*aliases), self.pick([self.rng.randrange(4), self.number(*aliases)])
        return self.pick([*[f"{x} {self.pick(_SIGNS[1:])} {other}"] * 4, f"{x} IS NOT NULL", f"{aliases[0]}.k <> 'q'"])

    def tie(self, one, other):
        """A condition between two items."""
        keys, numbers = f"{one}.k = {other}.k", f"{self.number(one)} = {self.number(other)}"
        unequal = f"{self.number(one)} {self.pick(_SIGNS[1:])} {self.number(other)}"
        either = f"(({keys} AND {self.condition(one)}) OR ({keys} AND {self.condition(other)}))"
        rare = [f"{one}.k IS NOT DISTINCT FROM {other}.k", unequal, either, f"({keys} OR {numbers})"]
        return self.pick([keys, keys, numbers, f"{keys} AND {unequal}", f"{keys} AND {self.condition(other)}", *rare])

    def call(self, alias):
        x = self.number(alias)
        calls = ["count(*)", f"count({x})", f"sum({x})", f"min({x})", f"max({x})", f"count(DISTINCT {x})"]
        calls += [f"sum({x} / 4) * 4", f"floor(avg({x} / 4) * 4 + 0.001)", f"median({x}) * 2"]
        return f"({self.pick([*calls, f'sum({x}) FILTER ({self.condition(alias)})'])})::bigint"

    def subquery(self, depth, outer):
        """The FROM and WHERE of one, which may be correlated, and the alias of its rows."""
        item, alias = self.source(depth - 1)
        tests = [self.tie(self.pick(outer), alias)] * (self.rng.random() < 0.65)
        tests += [self.test(depth - 1, *outer, alias)] * (self.rng.random() < 0.15) if depth else []
        return f"FROM {item} WHERE {' AND '.join(tests) or 'true'}", alias

    def scalar(self, depth, *outer):
        rest, alias = self.subquery(depth, outer)
        if self.rng.random() < 0.2:
            return f"(SELECT {alias}.v {rest} ORDER BY {self.order(alias)} LIMIT 1)"
        return f"(SELECT {self.call(alias)} {rest})"

    def test(self, depth, *outer):
        """A condition with a subquery."""
        kind, x, negation = self.rng.randrange(7), self.number(*outer), self.pick(["", "NOT "])
        if kind < 2:
            found = f"{x} {self.pick(_SIGNS)} {self.scalar(depth, *outer)}"
        else:
            rest, alias = self.subquery(depth, outer)
            operator = f"{negation}IN" if kind < 6 else f"{self.pick(_SIGNS)} {self.pick(['ANY', 'ALL'])}"
            found = f"{negation}EXISTS ({rest})" if kind < 4 else f"{x} {operator} (SELECT {self.number(alias)} {rest})"
        return self.pick([found, found, found, f"({found} OR {self.condition(*outer)})"])

    def items(self, *aliases):
        return f"{self.text(*aliases)} AS k, {self.number(*aliases)} AS v, {self.number(*aliases)} AS w"

    def order(self, alias=None):
        ways = ["", " DESC", " NULLS FIRST"]
        return ", ".join(f"{f'{alias}.' if alias else ''}{name}{self.pick(ways)}" for name in self.rng.sample("kvw", 3))

    def select(self, depth):
        item, t = self.source(depth)
        kind = self.rng.randrange(6)
        if kind == 0:
            return f"SELECT {self.pick(['', 'DISTINCT '])}{self.items(t)} FROM {item} WHERE {self.condition(t)}"
        if kind == 1:
            value = self.scalar(depth, t) if self.rng.random() < 0.6 else f"({self.test(depth, t)})::bigint"
            return f"SELECT {t}.k, {t}.v, {value} AS w FROM {item}"
        return f"SELECT {self.items(t)} FROM {item} WHERE {self.test(depth, t)}"

    def join(self, depth):
        (left, x), (right, y) = self.source(depth), self.source(depth - self.rng.randrange(2))
        how = self.pick(["INNER", "LEFT", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"])
        shown = [x] if how in ("SEMI", "ANTI") else [x, y]
        where = self.pick(["", "", f" WHERE {self.condition(self.pick(shown))}"])
        return f"SELECT {self.items(*shown)} FROM {left} {how} JOIN {right} ON {self.tie(x, y)}{where}"

    def comma_join(self, depth):
        (first, x), (second, y), (third, z) = self.source(0), self.source(0), self.source(depth)
        where = f"{self.tie(x, z)} AND {self.tie(z, y)}"
        return f"SELECT {self.items(x, y, z)} FROM {first}, {second}, {third} WHERE {where}"

    def group(self, depth):
        item, t = self.source(depth)
        having = self.pick(["", "", " HAVING count(*) > 1", " HAVING count(*) >= SUBQUERY"])
        if "SUBQUERY" in having:
            inner, alias = self.source(0)
            having = having.replace("SUBQUERY", f"(SELECT min({alias}.v) FROM {inner})")
        both = f"{t}.k, {t}.v"
        if (kind := self.rng.randrange(6)) == 0:
            return f"SELECT max({t}.k) AS k, {self.call(t)} AS v, {self.call(t)} AS w FROM {item}{having}"
        if kind < 3:
            return f"SELECT {t}.k, {self.call(t)} AS v, {self.call(t)} AS w FROM {item} GROUP BY {t}.k{having}"
        by = self.pick([both, f"ROLLUP ({both})", f"CUBE ({both})", f"GROUPING SETS ({t}.k, {t}.v, ())"])
        value = self.call(t) + self.pick(["", f" + 10 * grouping({both})"])
        return f"SELECT {both}, {value} AS w FROM {item} GROUP BY {by}{having}"

    def set_operation(self, depth):
        sides = []
        for _ in "xy":
            item, t = self.source(depth)
            sides.append(f"SELECT {t}.k, {t}.v % 2 AS v, 0::bigint AS w FROM {item}")
        return f" {self.pick(['UNION', 'EXCEPT', 'INTERSECT'])}{self.pick(['', ' ALL'])} ".join(sides)

    def over(self, depth):
        item, t = self.source(depth)
        by, x = self.pick([f"PARTITION BY {t}.k", f"PARTITION BY {t}.k", ""]), self.number(t)
        total, partial = f"{by} ORDER BY {self.order(t)}", f"{by} ORDER BY {t}.v{self.pick(['', ' DESC'])}"
        call = self.pick(
            [
                f"{self.pick(['rank', 'dense_rank'])}() OVER ({partial})",
                f"{self.pick(['row_number()', 'ntile(2)', f'lag({x})', f'lead({x}, 2, 0)'])} OVER ({total})",
                f"{self.pick(['sum', 'max', 'count', 'first_value'])}({x}) OVER ({total} {self.pick(_FRAMES)})",
                f"sum({x}) OVER ({partial} RANGE BETWEEN 1 PRECEDING AND CURRENT ROW)",
                f"{self.pick(['sum', 'min', 'count'])}({x}) OVER ({by})",
            ]
        )
        if self.rng.random() < 0.3:
            return f"SELECT {self.items(t)} FROM {item} QUALIFY {call} <= {self.pick([1, 2])}"
        return f"SELECT {t}.k, {t}.v, ({call})::bigint AS w FROM {item}"

    def top(self, depth):
        item, t = self.source(depth)
        if self.rng.random() < 0.3:
            return f"SELECT DISTINCT ON ({t}.k) * FROM {item} ORDER BY {t}.k, {self.order(t)}"
        return f"SELECT * FROM {item} ORDER BY {self.order(t)} LIMIT {self.pick([1, 3])} OFFSET {self.pick([0, 0, 1])}"
