"""JSON objects as typed columns, with projection pushdown. Keys match exactly, or else in any letter case.

DuckDB parses, and gives values back as text, so that they pass through the same checked casts as a CSV file's.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.expr.database import SqlError, literal, query
from dstream.expr.schemas import sql_type
from dstream.formats import records
from dstream.formats.locale import Locale
from dstream.formats.records import Mask, Offsets, Sieve, Values, concat, fault_where, joined, list_of, mask, matches
from dstream.formats.twin_names import stems
from dstream.formats.values import read_values

MAX_DEPTH = 256

_PARSED_TOGETHER = 1024
"""DuckDB keeps the trees of a chunk's records until its end. With this many they stay in the CPU's cache."""

STRING = r'"(?:[^"\\]|\\.)*"'
_SURROGATE = r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
_UP_TO_LONE_SURROGATE = rf"((?:[^\\]|\\[^u]|\\u[^dD]|\\u[dD][0-7]|\\u[dD][89abAB]..\\u[dD][c-fC-F])*){_SURROGATE}"


def keep_objects(sieve: Sieve) -> None:
    """Leave the records that begin like an object and are not nested too deeply. They may yet be invalid."""
    if not records.all_begin_with(sieve.records, b"{"):
        sieve.drop(matches(sieve.records, r"^\s*$"))
        sieve.set_aside(fault_where(~matches(sieve.records, r"^\s*\{"), "the line is not a JSON object"))
    sieve.set_aside(fault_where(_too_deep(sieve.records), f"the record is nested over {MAX_DEPTH} levels deep"))


def keep_valid(sieve: Sieve) -> None:
    """Leave the records that are valid JSON."""
    sieve.records, valid = validated(sieve.records)
    sieve.set_aside(fault_where(~valid, "the line is not valid JSON"))


def validated(texts: pa.Array) -> tuple[pa.Array, Mask]:
    """The texts, with U+FFFD for half a surrogate pair, which UTF-8 cannot hold; and which of them are valid JSON."""
    valid = is_valid(texts)
    halved = ~valid
    halved[halved] = matches(texts.filter(halved), _SURROGATE)
    if not halved.any():
        return texts, valid
    # With a lone one at the very end, each match begins where the last one ended, so none begins inside an escape.
    marked = pc.replace_substring_regex(concat(texts.filter(halved), r" \ud800"), _UP_TO_LONE_SURROGATE, r"\1\\ufffd")
    repaired = pc.utf8_slice_codeunits(marked, 0, -7)
    valid[halved] = is_valid(repaired)
    return pc.replace_with_mask(texts, halved & valid, repaired.filter(valid[halved])), valid


def is_valid(texts: pa.Array) -> Mask:
    return mask(_select("json_valid(x)", texts))


def read_records(
    sieve: Sieve, wanted: pa.Schema, locale: Locale, *, closed: bool, names: Sequence[str] = ()
) -> dict[str, pa.Array]:
    """The columns of the sound records. If `closed`, a value under any other key makes its record malformed.

    `names` are those of the whole schema, if only some are wanted, so that no column takes the key of another.
    """
    keep_objects(sieve)
    try:
        return read_objects(sieve, wanted, locale, closed=closed, names=names)
    except SqlError:
        keep_valid(sieve)
        return read_objects(sieve, wanted, locale, closed=closed, names=names)


def read_objects(
    sieve: Sieve, wanted: pa.Schema, locale: Locale, *, closed: bool, names: Sequence[str] = ()
) -> dict[str, pa.Array]:
    """Like `read_records` after `keep_objects`, but if any is invalid it raises `SqlError`, and changes nothing."""
    if not wanted.names:
        _select("json_type(x)", sieve.records)
        return {}
    columns, unknown_keys = _read_fields(sieve.records, list(wanted), locale, closed, names)
    if unknown_keys is not None:
        sieve.set_aside(unknown_keys)
        known = unknown_keys.is_null()
        columns = {name: Values(*(a if a is None else a.filter(known) for a in v)) for name, v in columns.items()}
    return sieve.finish(columns)


def read_json(texts: pa.Array, kind: pa.DataType, locale: Locale, closed: bool = False) -> Values:
    """Read valid JSON texts as a nested type."""
    texts = pc.if_else(pc.equal(texts, "null"), None, texts)
    fits = matches(texts, r"^\s*\[" if records.is_sequence(kind) else r"^\s*\{")
    incompatible = mask(texts.is_valid()) & ~fits
    cause = concat(pc.utf8_slice_codeunits(texts, 0, 80), f" does not fit {sql_type(kind).lower()}")
    texts, unknown_keys = pc.if_else(fits, texts, None), None
    if pa.types.is_struct(kind):
        fields, unknown_keys = _read_fields(texts, list(kind), locale, closed)
        values = records.struct_of(fields, ~fits, kind)
    elif pa.types.is_map(kind):
        shape = _select("json_keys(x)", texts)
        keys = read_values(shape.flatten(), kind.key_type, locale)
        items = _read(children(texts, "$.*", pa.types.is_nested(kind.item_type)).flatten(), kind.item_type, locale)
        values = list_of(shape, records.entries_of(keys, items), kind)
    else:
        shape = children(texts, "$[*]", pa.types.is_nested(kind.value_type))
        values = list_of(shape, _read(shape.flatten(), kind.value_type, locale, closed), kind)
    return Values(values.array, records.first_fault([fault_where(incompatible, cause), unknown_keys, values.faults]))


def keys_of(objects: pa.Array) -> list[str]:
    """The distinct keys, in the order in which they first appear."""
    return pc.unique(_select("json_keys(x)", objects).flatten()).to_pylist()


def twin_keys(objects: pa.Array, keys: Sequence[str]) -> set[str]:
    """Those of the objects' `keys` that some object has in more than one letter case, in all their spellings."""
    lowered = [key.lower() for key in keys]
    if len(set(lowered)) == len(keys):
        return set()
    lists = _select("json_keys(x)", objects)
    codes = pc.fill_null(pc.index_in(lists.flatten(), pa.array(keys)), -1).to_numpy()
    held = np.unique((pc.list_parent_indices(lists).to_numpy() * len(keys) + codes)[codes >= 0])
    groups = pc.index_in(pa.array(lowered), pa.array(lowered)).to_numpy()
    pairs, times = np.unique(held - held % len(keys) + groups[held % len(keys)], return_counts=True)
    return {keys[at] for at in np.flatnonzero(np.isin(groups, pairs[times > 1] % len(keys))).tolist()}


def children(texts: pa.Array, wildcard: str, as_json: bool) -> pa.Array:
    """For each text, the list of the values at a path."""
    return _select(f"json_extract{'' if as_json else '_string'}(x, '{wildcard}')::varchar[]", texts)


def extract(objects: pa.Array, keys: Sequence[str], as_json: bool) -> list[pa.Array]:
    """The values under exactly these keys: as JSON, or with strings unquoted. One parse serves them all."""
    if not keys:
        return []
    paths = ", ".join(literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in keys)
    picks = ", ".join(f"nullif(v[{n}]::varchar, 'null')" if as_json else f"v[{n}]" for n in range(1, len(keys) + 1))
    sql = f"SELECT {picks} FROM (SELECT json_extract{'' if as_json else '_string'}(x, [{paths}]) AS v FROM t)"
    whole = pa.table({"x": objects})
    chunks = pa.Table.from_batches(whole.to_batches(_PARSED_TOGETHER), whole.schema)
    return [records.as_array(column) for column in query(sql, t=chunks).columns]


def _read(texts: pa.Array, kind: pa.DataType, locale: Locale, closed: bool = False) -> Values:
    return read_json(texts, kind, locale, closed) if pa.types.is_nested(kind) else read_values(texts, kind, locale)


def _read_fields(
    objects: pa.Array, fields: Sequence[pa.Field], locale: Locale, closed: bool, all_names: Sequence[str] = ()
) -> tuple[dict[str, Values], pa.Array | None]:
    """The fields' values, and faults for the objects that have others."""
    groups: dict[tuple[bool, bool], list[str]] = {}
    for field in fields:
        groups.setdefault((pa.types.is_nested(field.type), _is_exact(field.type, locale)), []).append(field.name)
    texts: dict[str, pa.Array] = {}
    all_names = all_names or [field.name for field in fields]
    for (nested, exact), names in groups.items():
        texts |= texts_under(_numbers_quoted(objects) if exact else objects, names, nested, all_names)
    columns = {field.name: _read(texts[field.name], field.type, locale, closed) for field in fields}
    return columns, unknown_key_faults(objects, all_names) if closed else None


def texts_under(
    objects: pa.Array, names: Sequence[str], as_json: bool, all_names: Sequence[str]
) -> dict[str, pa.Array]:
    """Like `extract`. Only objects that lack a key can have it in another letter case, and are parsed again."""
    texts = dict(zip(names, extract(objects, names, as_json), strict=True))
    lacking = [mask(column.is_null()) for column in texts.values() if column.null_count > objects.null_count]
    if not lacking:
        return texts
    rows = np.flatnonzero(np.logical_or.reduce(lacking))
    doubtful = objects.take(rows) if len(rows) < len(objects) else objects
    keys = _select("json_keys(x)", doubtful)
    if not (respelled := _respelled(keys, all_names)).keys() & set(names):
        return texts
    values, parents = children(doubtful, "$.*", as_json).flatten(), pc.list_parent_indices(keys).to_numpy()
    for name in respelled.keys() & set(names):
        places = np.full(len(objects), -1)
        places[rows[parents[respelled[name]]]] = respelled[name]
        texts[name] = pc.coalesce(texts[name], values.take(pa.array(places, mask=places < 0)))
    return texts


def _respelled(keys: pa.Array, names: Sequence[str]) -> dict[str, Offsets]:
    """For each name that objects spell otherwise, the places among their flattened keys of those that stand for it.

    In one object, the exact name comes first, then the stem of a name such as `B_1`, then any other letter case.
    """
    flat, twins, lowered = keys.flatten(), stems(names), {name.lower(): name for name in names}
    spellings: dict[str, list[str]] = {}
    for key in sorted(set(pc.unique(flat).to_pylist()).difference(names), key=lambda key: (key not in twins, key)):
        if name := twins.get(key) or lowered.get(key.lower()):
            spellings.setdefault(name, [name]).append(key)
    places = {}
    for name, ranked in spellings.items():
        ranks = pc.index_in(flat, pa.array(ranked))
        found = np.flatnonzero(mask(ranks.is_valid()))
        found = found[np.argsort(ranks.drop_null().to_numpy(), kind="stable")]
        places[name] = found[np.unique(pc.list_parent_indices(keys).to_numpy()[found], return_index=True)[1]]
    return places


def unknown_key_faults(objects: pa.Array, names: Sequence[str]) -> pa.Array | None:
    """Faults for the objects that have a value under a key that stands for none of `names`."""
    keys = _select("json_keys(x)", objects)
    unknown = ~mask(pc.is_in(keys.flatten(), pa.array(names)))
    for places in _respelled(keys, names).values() if unknown.any() else ():
        unknown[places] = False
    if not unknown.any():
        return None
    held = mask(pc.not_equal(children(objects, "$.*", True).flatten(), "null"))
    cause = concat("the inferred schema has no ", keys.flatten(), ". Pass schema=... to read it or to leave it out")
    return list_of(keys, Values(keys.flatten(), fault_where(unknown & held, cause)), keys.type).faults


def _is_exact(kind: pa.DataType, locale: Locale) -> bool:
    """Whether a type holds fractions that a double would round."""
    if pa.types.is_decimal(kind) or (pa.types.is_timestamp(kind) and locale.epoch_unit not in (None, "ns")):
        return True
    return any(_is_exact(kind.field(at).type, locale) for at in range(kind.num_fields))


def _numbers_quoted(objects: pa.Array) -> pa.Array:
    """Turn numbers into strings if any has more digits than the parser's double would keep."""
    if not matches(objects, r"[\d.]{17}").any():
        return objects
    _select("json_type(x)", objects)  # Quoting could make an invalid number pass.
    # With a number at the very end, each match begins where the last one ended, so none begins inside a string.
    pattern = rf'((?:{STRING}|[^"\d-]|-I)*)(-?\d[\d.eE+-]*)'
    return pc.utf8_slice_codeunits(pc.replace_substring_regex(concat(objects, " 0"), pattern, r'\1"\2"'), 0, -3)


def _too_deep(records: pa.Array) -> Mask:
    deep = mask(pc.greater(pc.binary_length(records), 2 * MAX_DEPTH))
    if deep.any():
        long = records.filter(deep)
        deep[deep] = pc.add(pc.count_substring(long, "["), pc.count_substring(long, "{")).to_numpy() > MAX_DEPTH
    if deep.any():
        bare = pc.replace_substring_regex(records.filter(deep), STRING, "_")
        lengths, folded = pc.binary_length(bare).to_numpy(), np.frombuffer(joined(bare), np.uint8) | 32
        levels = np.cumsum((folded == ord("{")).view(np.int8) - (folded == ord("}")).view(np.int8), dtype=np.int32)
        starts = np.cumsum(lengths) - lengths
        deep[deep] = np.maximum.reduceat(levels, starts) - np.where(starts, levels[starts - 1], 0) > MAX_DEPTH
    return deep


def _select(sql: str, texts: pa.Array) -> pa.Array:
    return records.as_array(query(f"SELECT {sql} FROM t", t=pa.table({"x": texts}))[0])
