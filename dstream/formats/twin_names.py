"""Names that differ only in letter case. SQL cannot tell them apart, so all but one get a suffix: `b` and `B_1`."""

import re
from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa

from dstream.expr.database import quote
from dstream.expr.schemas import SchemaLike

_SCHEMA_TOKEN = re.compile(r"""([(,]\s*)("(?:[^"]|"")*"|\w+)(?=\s+\w)|'[^']*'|"[^"]*"|[()]""")


def distinct(names: Sequence[str], known: Collection[str] = ()) -> list[str]:
    """A name for each that differs in more than case. A `known` one keeps its own, or else the one in lower case.

    >>> distinct(["B", "b", "n", "n", "n_1"])
    ['B_1', 'b', 'n', 'n_2', 'n_1']
    """
    taken, kept, renamed = {name.lower() for name in names}, set(), list(names)
    for at in sorted(range(len(names)), key=lambda at: (names[at] in known, names[at]), reverse=True):
        if names[at].lower() in kept:
            renamed[at] = _free(names[at], taken)
        kept.add(names[at].lower())
    return renamed


def stems(names: Collection[str]) -> dict[str, str]:
    """The names that stand for another's spelling in a different case, by that spelling.

    >>> stems(["b", "B_1", "b_2"])
    {'B': 'B_1'}
    """
    lowered = {name.lower(): name for name in names}
    split = ((found[1], name) for name in reversed(list(names)) if (found := re.fullmatch(r"(.+)_\d+", name)))
    return {stem: name for stem, name in split if lowered.get(stem.lower(), stem) != stem}


def with_distinct_names(schema: SchemaLike) -> SchemaLike:
    """A user's schema, in which a name that differs only in case from an earlier one has a suffix, at any depth.

    >>> with_distinct_names("b double, B struct(b int, x int, X int)")
    'b double, "B_1" struct(b int, x int, "X_1" int)'
    """
    if isinstance(schema, pa.Schema):
        return pa.schema(_distinct_fields(schema))
    if not isinstance(schema, str):
        return schema
    levels: list[list[str]] = [[]]
    taken = set(re.findall(r"\w+", schema.lower()))

    def rename(token: re.Match[str]) -> str:
        if token[0].startswith("("):
            levels.append([])
        elif token[0] == ")" and len(levels) > 1:
            levels.pop()
        if not token[2]:
            return token[0]
        name = token[2][1:-1].replace('""', '"') if token[2].startswith('"') else token[2]
        levels[-1].append(name)
        return token[1] + quote(_free(name, taken)) if _is_twin(name, levels[-1][:-1]) else token[0]

    return _SCHEMA_TOKEN.sub(rename, f"({schema}")[1:]


def _distinct_fields(fields: Iterable[pa.Field]) -> list[pa.Field]:
    fields = list(fields)
    names = [field.name for field in fields]
    taken = set(map(str.lower, names))
    if len(taken) < len(names):
        names = [_free(name, taken) if _is_twin(name, names[:at]) else name for at, name in enumerate(names)]
    return [field.with_name(name).with_type(_distinct(field.type)) for field, name in zip(fields, names, strict=True)]


def _distinct(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct(_distinct_fields(kind))
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, _distinct(kind.item_type))
    return pa.list_(_distinct(kind.value_type)) if pa.types.is_list(kind) else kind


def _is_twin(name: str, earlier: Collection[str]) -> bool:
    return name not in earlier and name.lower() in map(str.lower, earlier)


def _free(name: str, taken: set[str]) -> str:
    free = next(f"{name}_{n}" for n in range(1, len(taken) + 2) if f"{name}_{n}".lower() not in taken)
    taken.add(free.lower())
    return free
