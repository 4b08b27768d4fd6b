"""The schema of watched files for which the user gives none: what a sample of them have between them.

Input that outgrows it stops the job before the commit, with the schema that the whole batch needs.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

import pyarrow as pa

from dstream.connectors.files.content import SMALL_BYTES, Changed, NotWhole
from dstream.connectors.files.files import Files, relocate
from dstream.connectors.files.identity import is_stored_as
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import folder_values, natural_order
from dstream.connectors.files.reader import Piece, Reader
from dstream.connectors.first_input import DryRun
from dstream.core import codes
from dstream.core.errors import InputError
from dstream.core.messages import log
from dstream.core.storage import Storage
from dstream.core.task import Task
from dstream.expr.database import has_floats
from dstream.expr.schemas import canonical, schema_option, sql_type
from dstream.formats.csv_records import read_field
from dstream.formats.inference import as_text_if_unknown, merge_fields, text_type
from dstream.formats.locale import PLAIN, is_number
from dstream.formats.values import without_null_words

Part = tuple[str, Entry | int, Sequence[Piece | None]]
"""A file's name, its entry in the plan or else its size, and pieces of it. `None` stands for its start."""

_SAMPLE_FILES = 16
_MOST_CHANGES = 5
_REMEDY = 'Pass schema="name type, ...".'


def infer_schema(files: Files, checkpoint: Storage | None) -> pa.Schema:
    """Read the start of up to 16 files, spread evenly from the first to the last."""
    listed = files.watched.files(checkpoint).files
    names = sorted((name for name, stat in listed.items() if stat.size), key=natural_order)
    places = sorted({at * (len(names) - 1) // (_SAMPLE_FILES - 1) for at in range(_SAMPLE_FILES)}) if names else []
    samples: dict[str, list[pa.Field]] = {}
    for name in (names[at] for at in places):
        try:
            with files.blaming(name), contextlib.suppress(FileNotFoundError, Changed, NotWhole):
                samples[name] = files.open(name, listed[name].size).infer()
        except InputError as error:
            raise codes.MISSING_SCHEMA(f"cannot infer a schema: {error}") from None
    if not (fields := merge_fields([field for sample in samples.values() for field in sample])):
        what = f"whole {files.reader_type.format} record" if names else "file"
        raise codes.MISSING_SCHEMA(f"there is no {what} at {files.watched.url} to infer a schema from.", _REMEDY)
    own = {field.name.lower() for field in fields}
    fields += [field for field in folder_fields(names) if field.name.lower() not in own]
    known = [field.with_type(as_text_if_unknown(field.type)) for field in fields]
    if unknown := [field.name for field, text in zip(fields, known, strict=True) if field.type != text.type]:
        log.warning("no value shows the type of %s, so it is read as text. %s", ", ".join(unknown), _REMEDY)
    return _reconciled(files, canonical(pa.schema(known)), samples, {name: listed[name].size for name in samples})


def refuse_outgrown(
    files: Files, task: Task, parts: Sequence[Part], batch: Sequence[Part], columns: Collection[str] | None
) -> None:
    """Raise if these `parts` of a `batch` need another schema than the inferred one for the `columns` in use."""
    schema, dry = files.options.schema, DryRun("", in_batch=task.in_batch)
    if columns is not None and set(schema.names) <= set(columns):
        columns = None
    culprit = next((part for part in parts if _widened(files, dry, schema, [part], columns) != schema), None)
    if culprit is None:
        return
    wider = _settled(files, dry, schema, batch, columns)
    changes = [_change(field, schema) for field in wider if field not in schema]
    more = f"; and {len(changes) - _MOST_CHANGES} more" if len(changes) > _MOST_CHANGES else ""
    raise codes.SCHEMA_MISMATCH(
        f"{files.watched.label(culprit[0])} has outgrown the inferred schema, so its batch was not committed: "
        f"{'; '.join(changes[:_MOST_CHANGES])}{more}.",
        f"To read all of it, pass {schema_option(wider)}\n  "
        f"Or, to leave out new columns and reject the records that do not fit, pass {schema_option(schema)}",
    ) from None


def _change(field: pa.Field, before: pa.Schema) -> str:
    if field.name not in before.names:
        return f"the column {field.name!r} is new"
    now, then = (sql_type(kind).lower() for kind in (field.type, before.field(field.name).type))
    return f"{field.name} needs {now}, not {then}"


def _settled(
    files: Files, task: Task, schema: pa.Schema, parts: Sequence[Part], columns: Collection[str] | None
) -> pa.Schema:
    """A type that one file needs may not hold what another has, so it takes several rounds. Types only grow."""
    seen = []
    while schema not in seen:
        seen.append(schema)
        schema = _widened(files, task, schema, parts, columns)
    return schema


def _widened(
    files: Files, task: Task, schema: pa.Schema, parts: Sequence[Part], columns: Collection[str] | None
) -> pa.Schema:
    """One round. A file that cannot be read is left for its own task to report."""
    files = dataclasses.replace(files, options=dataclasses.replace(files.options, schema=schema, inferred=True))
    wanted, changed = pa.schema([field for field in schema if columns is None or field.name in columns]), []
    for name, extent, pieces in parts:
        with contextlib.suppress(InputError), files.blaming(name):
            reader = files.open(name, extent) if isinstance(extent, int) else _planned(files, name, extent)
            for piece in (piece for piece in pieces if not (piece and piece.oversize)):
                changed += [f for f in reader.widen(task, piece, wanted, columns is None) if f not in schema]
            for field in (field for field in wanted if reader.folders.get(field.name.lower()) is not None):
                text = reader.folders[field.name.lower()]
                if read_field(pa.array([text]), field.type, PLAIN).faults is not None:
                    changed += [field, field.with_type(_folder_type({text}))]
    news = {field.name.lower(): field.with_type(as_text_if_unknown(field.type)) for field in merge_fields(changed)}
    if not news:
        return schema
    own = [field.with_type(news.pop(field.name.lower(), field).type) for field in schema]
    return canonical(pa.schema([*own, *news.values()]))


def _planned(files: Files, name: str, entry: Entry) -> Reader:
    """The file may have been rotated since the plan."""
    with contextlib.suppress(FileNotFoundError, Changed):
        if is_stored_as(reader := files.open(name, entry.span), entry):
            return reader
    if (moved := relocate(files, name, entry)) is None:
        raise Changed
    return moved


def _reconciled(
    files: Files, schema: pa.Schema, samples: Mapping[str, list[pa.Field]], sizes: Mapping[str, int]
) -> pa.Schema:
    """Look again where the files disagree: at a small one with an odd cell, and at integers beside floats."""
    if files.reader_type.format == "parquet":
        return schema
    task, floats = DryRun(""), []
    parts: dict[str, Part] = {name: (name, size, [None]) for name, size in sizes.items()}
    found = {name: {field.name.lower(): field for field in fields} for name, fields in samples.items()}

    def lines(name: str) -> int:
        with files.blaming(name):
            return files.open(name, sizes[name]).content.read(0, SMALL_BYTES).count(b"\n")

    for at, field in enumerate(schema):
        own = {name: fields[field.name.lower()] for name, fields in found.items() if field.name.lower() in fields}
        numbers = {name: other for name, other in own.items() if is_number(other.type)}
        odd = [name for name, other in own.items() if name not in numbers and not pa.types.is_null(other.type)]
        if numbers and len(odd) == 1 and lines(odd[0]) < sum(map(lines, numbers)):
            trial = schema.set(at, field.with_type(merge_fields(list(numbers.values()))[0].type))
            schema = _settled(files, task, trial, [parts[name] for name in own], [field.name])
        elif len({other.type for other in own.values()}) > 1 and any(has_floats(other.type) for other in own.values()):
            floats.append(field.name)
    return _settled(files, task, schema, list(parts.values()), floats) if floats else schema


def folder_fields(names: Iterable[str]) -> Sequence[pa.Field]:
    """The columns that `column=value` folders give."""
    values: dict[str, set[str | None]] = {}
    for folder in dict.fromkeys(name.rpartition("/")[0] for name in names):
        for column, value in folder_values(f"{folder}/").items():
            values.setdefault(column, set()).add(value)
    # A folder's null has a name of its own, so that NA is text there.
    return merge_fields([pa.field(column, _folder_type(texts)) for column, texts in values.items()])


def _folder_type(texts: set[str | None]) -> pa.DataType:
    array = pa.array(texts - {None}, pa.string())
    return pa.string() if without_null_words(array, pa.float64()).null_count else text_type(array, PLAIN)
