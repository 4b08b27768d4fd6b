"""Makes a random query from a seed, over the tables of `comparing`.

Each query has one right answer: every ranking ends with all of its columns, and floats are sums of quarters, except
those marked `approx`, which nothing is decided by. Steps are stacked with no regard to what a stream can keep, and some
clauses are there to be refused, so the generator does not share the planner's idea of what is safe.
"""

import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Col:
    """`kind` is int, num, approx, text, bool, time, list or struct. A time's `role` is event, bound or nothing."""

    name: str
    kind: str
    role: str = ""


@dataclass(frozen=True)
class Rel:
    """A query, or with `named`, a name that FROM can read."""

    sql: str
    cols: list[Col]
    named: bool = False


def _table(name, columns):
    return Rel(name, [Col(*column.split(":")) for column in columns.split()], named=True)


A = _table("a", "id:int k:text v:int x:num t:time:event tags:list s:struct")
B = _table("b", "id:int k:text w:int t:time:event")
C = _table("c", "id:int K:text v:int d:num")
DIM, MANY = _table("dim", "k:text label:text n:int"), _table("many", "id:int k:text m:int")

_FORMS = {
    "int": "({int} + {int})|({int} - 1)|({int} % 2)|({int} // 2)|-({int})|abs({int})|length({text})|coalesce({int}, 0)"
    "|CASE WHEN {bool} THEN {int} ELSE {int} END|nullif({int}, 1)|({bool})::int|second({time})|greatest({int}, {int})"
    "|len({list})|({list})[1]|({struct}).f|({int})::hugeint|list_sum([y * {int} FOR y IN {list}])",
    "num": "({num} + {int})|({int} / 2)|({num} * 2)|coalesce({num}, 0.5)|floor({num})|({int} * 0.25)",
    "text": "lower({text})|({text}).upper()|({text} || 'x')|({text} || 'X')|coalesce({text}, 'it''s')|({int})::varchar"
    "|({struct})['g']|concat({text}, {int})",
    "bool": "({int} > {int})|({int} <= 1)|({num} = {int})|({text} = {text})|({text} <> 'p')|({int} IS NULL)"
    "|({bool} OR {bool})|({bool} AND {bool})|(NOT {bool})|({int} BETWEEN 0 AND 2)|({int} IN (0, 2, 3))"
    "|({text} ILIKE 'q%')|({text} IS DISTINCT FROM {text})|({int} NOT IN (1, {int}))|({time} <= {time})",
    "time": "({time} + INTERVAL 1 SECOND)|({time} - INTERVAL '2 seconds')|({time})::timestamptz",
    "list": "[{int}, {int}]|list_filter({list}, lambda v: v > 1)",
    "struct": "struct_pack(f := {int}, g := {text})",
}
_CONSTANTS = {"int": "0|1|2|-1|NULL::int", "num": "1.5|0.25::double", "text": "'p'|'Q'", "bool": "true|NULL::bool"}
_CONSTANTS |= {"time": "TIMESTAMP '2024-03-01'", "list": "[1, 2]", "struct": "{'f': 1, 'g': 'p'}"}
_SUBQUERIES = {
    "int": "(SELECT max(n) FROM dim)|(SELECT count(*) FROM many z WHERE z.k = {text})"
    "|(SELECT z.m FROM many z WHERE {text} = z.k ORDER BY z.id LIMIT 1)"
    "|(SELECT sum(z.m) FROM many z WHERE z.m < {int})",
    "text": "(SELECT z.label FROM dim z WHERE z.n = {int})",
    "bool": "({int} IN (SELECT m FROM many))|({num} NOT IN (SELECT n FROM dim WHERE n > 0))"
    "|({text} NOT IN (SELECT k FROM many))|EXISTS (FROM many z WHERE z.k = {text} AND z.m > 0)"
    "|NOT EXISTS (FROM many z WHERE z.k = {text} AND z.m > {int})"
    "|({int} IN (SELECT z.m FROM many z WHERE z.k = {text}))"
    "|({int} IN (SELECT w FROM b))|({int} NOT IN (SELECT w FROM b))|({int} > ALL (SELECT m FROM many))",
}
_AGGREGATES = {
    "int": "count(*)|count(*)|count({text})|sum({int})|sum({int})|min({int})|max({int})|count(DISTINCT {int})"
    "|sum({int}) FILTER ({bool})|count(*) FILTER ({bool})|(max({int}) - min({int}))|(sum({int}) // 2)"
    "|sum(DISTINCT {int})|quantile_disc({int}, 0.5)",
    "num": "sum({num})|max({num})|median({int})",
    "approx": "avg({int})|avg({num})|var_pop({int})",
    "text": "min({text})|max({text})",
    "bool": "bool_or({bool})",
    "time": "max({time})",
}
_DISTANCES = [
    "abs(epoch({0}) - epoch({1})) {3} {2}",
    "abs(epoch_ms({0} - {1})) {3} {2}500",
    "date_diff('second', {0}, {1}) BETWEEN -1 AND {2}",
    "date_diff('minute', {1}, {0}) = {2} - 1",
    "abs(date_sub('minutes', {0}, {1})) {3} 1",
]
_SCALARS = ("int", "int", "num", "text", "text", "bool")
_UNKEPT = [
    "SELECT * FROM {0} ORDER BY 1",
    "SELECT *, sum(1) OVER () AS total FROM {0}",
    "SELECT *, dense_rank() OVER (ORDER BY {1}) AS place FROM {0} QUALIFY place <= 2",
    "SELECT {1}, count(*) AS n FROM {0} GROUP BY ROLLUP ({1})",
    "SELECT {1} FROM {0} EXCEPT SELECT NULL FROM b",
    "SELECT {1} FROM {0} INTERSECT ALL SELECT {1} FROM {0}",
    "SELECT {1}, (SELECT count(*) FROM b) AS n FROM {0}",
    "SELECT count(*) AS n FROM (FROM {0} LIMIT 2)",
    "SELECT {1}, (SELECT count(*) FROM {0}) AS n FROM {0}",
]


def generate(seed):
    """A query's text."""
    maker = _Maker(random.Random(seed))
    result = maker.relation(maker.pick([2, 2, 3] if maker.theme else [1, 1, 2, 2, 2, 3]))
    if maker.chance(0.05):
        result = Rel(maker.pick(_UNKEPT).format(maker.name(result).sql, result.cols[0].name), [])
    return f"WITH {', '.join(maker.ctes)} {result.sql}" if maker.ctes else result.sql


class _Maker:
    """A `theme` stacks steps of one family, which chance alone would seldom do without a refusal between them."""

    def __init__(self, rng):
        self.rng, self.pick, self.ctes, self.made, self.count = rng, rng.choice, [], [], 0
        self.theme = rng.choice(["updates", "windows", None, None])

    def chance(self, probability):
        return self.rng.random() < probability

    def new(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def relation(self, depth):
        if depth == 0:
            return self.pick([A, A, A, B, B, C])
        if self.made and self.chance(0.1):
            return replace(found := self.pick(self.made), sql=f"FROM {found.sql}", named=False)
        steps = [self.select] + [self.group] * 4 if self.theme else [self.select] * 4 + [self.group] * 5 + [self.union]
        return self.pick(steps)(depth - 1)

    def name(self, rel):
        if not rel.named:
            self.ctes.append(f"{(name := self.new('q'))} AS ({rel.sql})")
            self.made.append(rel := Rel(name, rel.cols, named=True))
        return rel

    def item(self, rel, window=None):
        """An item of FROM, and its columns under their qualified names."""
        alias, cols = self.new("r"), rel.cols
        times = [col for col in cols if col.role] or [col for col in cols if col.kind == "time"]
        if window and times:
            size, time = self.pick([2, 4, 5, 10]), self.pick(times)
            arguments = [f"'{self.name(rel).sql}'", time.name, f"INTERVAL {size} SECOND"]
            arguments[1] += " - INTERVAL 1 MICROSECOND" * (time.name == "window_end")
            arguments += {"hop": [f"'{self.pick([1, 2, 2, size])}s'"], "session": [cols[0].name]}.get(window, [])
            sql, cols = f"{window}({', '.join(arguments)})", [col for col in cols if not col.name.startswith("window_")]
            cols = [*cols, Col("window_start", "time", "bound"), Col("window_end", "time", "bound")]
        else:
            sql = self.name(rel).sql if rel.named or self.chance(0.4) else f"({rel.sql})"
        return f"{sql} {alias}", [replace(col, name=f"{alias}.{col.name}") for col in cols]

    def source(self, depth, window=None):
        """A FROM clause, its columns, and conditions for WHERE."""
        rel = self.relation(depth)
        if self.theme and depth:  # Earlier windows, if any, are grouped again or rolled up.
            window = window if self.theme == "windows" and self.chance(0.3) else None
        if window == "session":
            rel = replace(rel, cols=sorted(rel.cols, key=lambda col: col.kind != "text"))
        (sql, cols), where = self.item(rel, window), []
        for _ in range(self.pick([0, 0, 0, 1, 1, 2]) if window != "session" or self.chance(0.1) else 0):
            joins = [self.table_join] * 4 + [self.stream_join] * (5 if window != "hop" else 1) + [self.as_of_join]
            joins = [self.table_join] if self.theme == "updates" and depth else joins
            sql, cols = self.pick(joins)(sql, cols, where, depth)
        if self.chance(0.4 if window != "session" else 0.1):
            where.append(self.value("bool", cols, 2, subqueries=0.3))
        return sql + (f" WHERE {' AND '.join(where)}" if where else ""), cols

    def conditions(self, ours, theirs):
        kind = self.pick(["text", "text", "int"])
        other = self.pick([kind, "num"]) if kind == "int" else kind
        on = [f"{self.value(kind, ours, self.pick([0, 0, 1]))} = {self.value(other, theirs, self.pick([0, 0, 1]))}"]
        on = on if self.chance(0.92) else []
        return on + [self.value("bool", side, 1) for side in (ours + theirs, ours, theirs) if self.chance(0.2)]

    def joined(self, left, right, how, on, where):
        (sql, ours), (other, theirs) = left, right
        shared = {_short(col).lower(): col.kind for col in ours if _is_unique(col, ours)}
        shared = [_short(col) for col in theirs if shared.get(_short(col).lower()) == col.kind and _short(col) != "id"]
        if how in ("SEMI", "ANTI") and self.chance(0.5):
            where.append(f"{'NOT ' * (how == 'ANTI')}EXISTS (FROM {other} WHERE {' AND '.join(on or ['true'])})")
            return left
        if how == "INNER" and self.chance(0.3):
            where += on
            return f"{sql} CROSS JOIN {other}", ours + theirs
        using = [name for name in shared if name.lower() in ("k", "window_start", "window_end")]
        clause = f"USING ({', '.join(using)})" if using and self.chance(0.25) else f"ON {' AND '.join(on or ['true'])}"
        return f"{sql} {how} JOIN {other} {clause}", ours + theirs * (how not in ("SEMI", "ANTI"))

    def table_join(self, sql, cols, where, depth):
        counts = Rel("SELECT k, sum(m) AS m, 1 AS one FROM many GROUP BY k", [Col("k", "text"), *_ints("m", "one")])
        sides = [(sql, cols), self.item(self.pick([DIM, DIM, MANY, counts]))]
        on, how = self.conditions(cols, sides[1][1]), self.pick(["INNER", "LEFT"] * 5 + ["SEMI", "ANTI"] * 2 + ["FULL"])
        if " JOIN " not in sql and self.chance(0.2):
            sides, how = sides[::-1], {"LEFT": self.pick(["RIGHT"] * 4 + ["LEFT"])}.get(how, how)
        return self.joined(*sides, how, on, where)

    def stream_join(self, sql, cols, where, depth):
        windowed = any(col.role == "bound" for col in cols) and self.chance(0.7)
        rel = self.group(0, windowed=True) if windowed else self.relation(self.pick([0, 0, depth]))
        other, theirs = self.item(rel, "tumble" if self.chance(0.1) else None)
        on, times = self.conditions(cols, theirs), [[col.name for col in side if col.role] for side in (cols, theirs)]
        hows = ["INNER"] * 8 + ["SEMI", "LEFT"]
        if all(times) and self.chance(0.85):
            ours, their = map(self.pick, times)
            low, high = (f"INTERVAL ({self.rng.randint(*span)}) SECOND" for span in ((-4, 1), (0, 4)))
            first, second = self.pick([">", ">="]), self.pick(["<", "<="])
            on += self.pick(
                [
                    [f"{their} BETWEEN {ours} + {low} AND {ours} + {high}"],
                    [f"{their} - {low} {first} {ours}", f"{their} {second} {high} + {ours}"],
                    [
                        f"{ours} {first} {their} - {high}",
                        f"{self.pick(times[0])} {second} {self.pick(times[1])} - {low}",
                    ],
                    [f"{ours} = {their}"],
                    [f"{their} - {ours} {first} {low}", f"{high} {first} {their} - {ours}"],
                    [self.pick(_DISTANCES).format(ours, their, self.rng.randint(0, 3), second)],
                    [f"time_bucket('4s', {ours}) = time_bucket('4s', {their})"],
                ]
            )
            hows = ["INNER", "INNER", "LEFT", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"]
        return self.joined((sql, cols), (other, theirs), self.pick(hows), on, where)

    def as_of_join(self, sql, cols, where, depth):
        other, theirs = self.item(B)
        time = self.pick([col.name for col in cols if col.role] or [self.value("time", cols, 0)])
        on = [f"{self.value('text', cols, 0)} = {theirs[1].name}"] * self.chance(0.7)
        on.append(
            f"{time}{self.pick(['', '', ' - INTERVAL 2 SECOND'])} {self.pick(['>=', '>'] * 4 + ['<'])} {theirs[3].name}"
        )
        return f"{sql} ASOF {self.pick(['', 'LEFT'])} JOIN {other} ON {' AND '.join(on)}", cols + theirs

    def value(self, kind, cols, depth, subqueries=0.0):
        """An expression of that kind."""
        own = [col for col in cols if col.kind == kind]
        if kind in _SUBQUERIES and self.chance(subqueries):
            return self.filled(self.pick(_SUBQUERIES[kind].split("|")), cols, 0, qualified=True)
        if depth > 0 or (kind == "bool" and not own and self.chance(0.9)):
            forms = _FORMS[kind].replace("||", "\0").split("|")
            return self.filled(self.pick(forms).replace("\0", "||"), cols, max(depth - 1, 0))
        return self.spelled(self.pick(own), cols) if own else self.pick(_CONSTANTS[kind].split("|"))

    def filled(self, form, cols, depth, qualified=False):
        first, *rest = form.split("{")
        for part in rest:
            kind, text = part.split("}", 1)
            first += self.value(kind, cols + cols * qualified, self.rng.randint(0, depth)) + text
        return first

    def spelled(self, col, cols):
        """Only a name that no other table can have goes without its table."""
        name = _short(col) if col.name[-1].isdigit() and _is_unique(col, cols) and self.chance(0.1) else col.name
        return name.upper() if self.chance(0.1) else name

    def listed(self, items):
        """A select list from expressions and their columns. An alias may be the name of some input column."""
        texts, cols = [], []
        for sql, col in items:
            taken = [other.name.lower() for other in cols]
            name = _short(col) if col.name else self.pick(["v", "k", "n", "W", self.new("e"), self.new("e")])
            name = self.new("e") if name.lower() in taken else name
            texts.append(sql if col.name and name == _short(col) and sql == col.name else f"{sql} AS {name}")
            cols.append(replace(col, name=name))
        return texts, cols

    def select(self, depth):
        source, cols = self.source(depth, self.pick(["tumble"] + [None] * 4))
        items = [(col.name, col) for col in cols if self.chance(0.8 if col.role else 0.4)]
        for kind in self.rng.choices([*_SCALARS, "time"], k=self.rng.randint(0 if items else 1, 2)):
            items.append((self.value(kind, cols, self.pick([1, 2]), 0.15), Col("", kind, "event" * (kind == "time"))))
        texts, shown = self.listed(items)
        if self.chance(0.15) and shown[-1].kind == "int" and shown[-1].name.startswith("e"):
            texts.append(f"{shown[-1].name} + 1 AS {(name := self.new('e'))}")
            return self.finished(texts, [*shown, Col(name, "int")], source)
        if self.chance(0.06):
            texts.append(f"unnest({self.value('list', cols, 0)}) AS {(name := self.new('e'))}")
            return self.finished(texts, [*shown, Col(name, "int")], source)
        if self.chance(0.2):
            return self.starred(source, cols)
        return self.ranked(texts, shown, source, items)

    def starred(self, source, cols):
        table = cols[0].name.partition(".")[0]
        own = [replace(col, name=_short(col)) for col in cols if col.name.startswith(f"{table}.")]
        if self.chance(0.3):  # DuckDB decides the other columns, and numbers the repeated names.
            return Rel(f"SELECT * FROM {source}", own)
        star = f"{table}.*"
        if len(own) > 2 and self.chance(0.5):
            star += f" EXCLUDE ({own.pop(self.rng.randrange(len(own))).name.upper()})"
        if own[0].kind in _SCALARS and self.chance(0.5):
            star += f" REPLACE ({self.value(own[0].kind, cols, 1)} AS {own[0].name})"
        elif self.chance(0.3):
            star += f" RENAME ({own[0].name} AS {(name := self.new('e'))})"
            own[0] = replace(own[0], name=name)
        return self.finished([star], own, source)

    def group(self, depth, windowed=False):
        windows = ["tumble", "tumble", "hop", "session", "bucket"] * (windowed or self.theme != "updates")
        window = self.pick(windows + [None] * (0 if windowed or self.theme == "windows" else 5))
        source, cols = self.source(depth, window if window != "bucket" else None)
        bounds = [col for col in cols if col.role == "bound"]
        keys = [(col.name, col) for col in self.rng.sample(bounds, min(len(bounds), self.pick([1, 2, 2])))]
        keys = keys if window or self.chance(0.7) else []
        if (
            window == "bucket"
            and not (keys and self.chance(0.7))
            and (times := [col for col in cols if col.kind == "time"])
        ):
            forms = ["time_bucket(INTERVAL 4 SECOND, {})", "time_bucket('7 seconds', {})", "date_trunc('minute', {})"]
            forms += [
                "time_bucket(INTERVAL 5 SECOND, {}, INTERVAL 2 SECOND)",
                "time_bucket('2s', {}) + INTERVAL 2 SECOND",
            ]
            keys.append((self.pick(forms).format(self.pick(times).name), Col("", "time", "bound")))
        if window == "session" and cols[0].kind != "approx" and self.chance(0.9):
            keys.append((cols[0].name, cols[0]))
        else:
            for kind in self.rng.choices(_SCALARS, k=self.pick([0, 1, 1, 1, 2])):
                keys.append((f"{self.value(kind, cols, self.pick([0, 0, 1]), 0.05)}", Col("", kind)))
        kinds = self.rng.choices(["int"] * 5 + [*_AGGREGATES], k=self.rng.randint(0 if keys else 1, 3))
        calls = [(self.aggregate(kind, cols), Col("", kind)) for kind in kinds]
        texts, shown = self.listed([*keys, *calls])
        ways = [[str(at), col.name if col.name[0] == "e" else str(at)] for at, col in enumerate(shown, 1)]
        by = [self.pick([*way, sql if "." in sql else way[0]]) for (sql, _), way in zip(keys, ways, strict=False)]
        source += f" GROUP BY {'ALL' if self.chance(0.25) else ', '.join(by)}" if keys else ""
        if self.chance(0.3):
            named = [col.name for col in shown if col.kind == "int"]
            limit = self.pick(["1", "2", "(SELECT min(n) + 1 FROM dim)"])
            source += (
                f" HAVING {self.pick([self.aggregate('int', cols), *named])} {self.pick(['>', '<=', '<>'])} {limit}"
            )
        return (
            self.finished(texts, shown, source)
            if "BY ALL" in source[-99:]
            else self.ranked(texts, shown, source, keys + calls)
        )

    def aggregate(self, kind, cols):
        if kind == "text" and self.chance(0.3):
            return "string_agg({0}, '' ORDER BY {0})".format(self.value("text", cols, 0))
        return self.filled(self.pick(_AGGREGATES[kind].split("|")), cols, self.pick([0, 0, 1]))

    def order(self, values):
        """An order of all of the values, with those that may be rounded last."""
        values = sorted(self.rng.sample(values, len(values)), key=lambda value: value[1].kind == "approx")
        return ", ".join(sql + self.pick(["", " DESC", " ASC NULLS FIRST", " DESC NULLS FIRST"]) for sql, _ in values)

    def ranked(self, texts, shown, source, items):
        """Perhaps with a call over a window, or a top for each group."""
        exact = [(sql, col) for sql, col in items if col.kind != "approx"]
        bounds = [sql for sql, col in items if col.role == "bound"]
        if not (exact and self.chance(0.4 if bounds else 0.15)):
            return self.finished(texts, shown, source)
        per = [*self.rng.sample(bounds, min(len(bounds), 1)), *(sql for sql, _ in exact if self.chance(0.2))]
        over, name = f"PARTITION BY {', '.join(per)}" if per else "", self.new("e")
        call = f"row_number() OVER ({over} ORDER BY {self.order(items)})"
        if bounds and self.chance(0.6):
            function = self.pick(["rank()", "dense_rank()", "count(*)", "sum(1)"])
            call = f"{function} OVER ({over} ORDER BY {self.order(exact[-1:])})"
        test = self.pick(
            ["{} <= 2", "{} = 1", "{} < 3", "2 >= {}", "{} BETWEEN 2 AND 3", "{} = 2", "{} <= 3", "{} > 1"]
        )
        with_place = f"SELECT {', '.join(texts)}, {call} AS {name} FROM {source}", [*shown, Col(name, "int")]
        match self.rng.randrange(3):
            case 0:
                return self.finished(texts, shown, f"{source} QUALIFY {test.format(call)}")
            case 1:
                return Rel(f"{with_place[0]} QUALIFY {test.format(name)}", with_place[1])
        return Rel(f"FROM {self.item(Rel(*with_place))[0]} WHERE {test.format(name)}", with_place[1])

    def finished(self, texts, shown, source):
        distinct = "DISTINCT " * (self.chance(0.12) and all(col.kind != "approx" for col in shown))
        exact = [str(at) for at, col in enumerate(shown, 1) if col.kind in _SCALARS]
        if exact and self.chance(0.05):
            order = self.order([(str(at), col) for at, col in enumerate(shown, 1)]) + self.pick(["", "", " LIMIT 2"])
            on = self.pick(exact)
            return Rel(f"SELECT DISTINCT ON ({on}) {', '.join(texts)} FROM {source} ORDER BY {order}", shown)
        return Rel(f"SELECT {distinct}{', '.join(texts)} FROM {source}{self.limit(shown)}", shown)

    def limit(self, shown):
        if not self.chance(0.02 if self.theme == "windows" else 0.1):
            return ""
        order = self.order([(self.pick([str(at), col.name]), col) for at, col in enumerate(shown, 1)])
        order = "ALL" if self.chance(0.15) and all(col.kind != "approx" for col in shown) else order
        return f" ORDER BY {order} LIMIT {self.pick([0, 1, 2, 3, 3, 5, 5])}{self.pick(['', '', ' OFFSET 1'])}"

    def union(self, depth):
        kinds = self.rng.choices(["int", "num", "text", "time"], k=self.rng.randint(1, 3))
        shown, by_name, parts = (
            [Col(self.new("e"), kind, "event" * (kind == "time")) for kind in kinds],
            self.chance(0.4),
            [],
        )
        grouped = self.chance(0.35)
        for index in range(self.pick([2, 2, 3])):
            source, cols = self.source(self.pick([0, depth]))
            own = self.rng.sample(shown, self.rng.randint(1, len(shown))) if by_name and index else shown
            values = [self.value(self.pick([c.kind, "int"]) if c.kind == "num" else c.kind, cols, 0) for c in own]
            values = [f"{self.pick(['', '', 'min', 'max'])}({value})" for value in values] if grouped else values
            listed = ", ".join(f"{value} AS {col.name}" for value, col in zip(values, own, strict=True))
            parts.append(f"SELECT {listed} FROM {source}{' GROUP BY ALL' * grouped}")
        operator = f" UNION{' ALL' * self.chance(0.75)}{' BY NAME' * by_name} "
        return Rel(operator.join(parts) + self.limit(shown), shown)


def _short(col):
    return col.name.rpartition(".")[2]


def _is_unique(col, cols):
    return sum(_short(other).lower() == _short(col).lower() for other in cols) == 1


def _ints(*names):
    return [Col(name, "int") for name in names]
