"""Lists, maps and structs put together from parts that were read apart. A fault in a part is a fault of its row."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.formats.records import Mask, Values, fault_where, first_fault, mask, within


def is_sequence(kind: pa.DataType) -> bool:
    """Whether a type is a list of any kind."""
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def struct_of(fields: Mapping[str, Values], nulls: Mask, kind: pa.DataType) -> Values:
    """Structs of `fields`, which are in the order of `kind`."""
    array = pa.StructArray.from_arrays([v.array for v in fields.values()], fields=list(kind), mask=pa.array(nulls))
    return Values(array, first_fault(within(f"{name}: ", values).faults for name, values in fields.items()))


def list_of(shape: pa.Array, items: Values, kind: pa.DataType) -> Values:
    """Lists or maps as long as the lists of `shape`, filled with `items`. A map's items are structs of two fields."""
    lengths = pc.fill_null(pc.list_value_length(shape), 0).to_numpy()
    offsets, nulls, faults = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32()), shape.is_null(), None
    if items.faults is not None:
        bad = np.flatnonzero(mask(items.faults.is_valid()))[::-1]
        culprits = np.full(len(shape), -1)
        culprits[np.repeat(np.arange(len(shape)), lengths)[bad]] = bad
        faults = items.faults.take(pa.array(culprits, mask=culprits < 0))
    if pa.types.is_map(kind):
        keys, values = items.array.flatten()
        if keys.null_count:  # Only in rows that have a fault, but no map can hold one.
            kept = mask(keys.is_valid())
            offsets = pa.array(np.concatenate([[0], np.cumsum(kept)])[offsets.to_numpy()], pa.int32())
            keys, values = keys.filter(kept), values.filter(kept)
        return Values(pa.MapArray.from_arrays(offsets, keys, values, type=kind, mask=nulls), faults)
    lists = pa.ListArray.from_arrays(offsets, items.array, mask=nulls)
    if pa.types.is_fixed_size_list(kind):
        wrong_size = (lengths != kind.list_size) & ~mask(nulls)
        faults = first_fault([faults, fault_where(wrong_size, f"the list does not have {kind.list_size} items")])
        lists = lists.take(pa.array(np.arange(len(lists)), mask=wrong_size))
    return Values(lists.cast(kind), faults)


def entries_of(keys: Values, values: Values) -> Values:
    """The items of a map, for `list_of`."""
    faults = first_fault([keys.faults, fault_where(mask(keys.array.is_null()), "a key is null"), values.faults])
    return Values(pa.StructArray.from_arrays([keys.array, values.array], ["key", "value"]), faults)
