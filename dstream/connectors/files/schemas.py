"""The schema of watched files for which the user gives none: what a sample of them have between them."""

import contextlib
from collections.abc import Iterable, Sequence

import pyarrow as pa

from dstream.connectors.files.content import Changed, NotWhole
from dstream.connectors.files.files import Files
from dstream.connectors.files.listing import folder_values, natural_order
from dstream.core.errors import InputError, JobError
from dstream.core.messages import log
from dstream.core.storage import Storage
from dstream.kernel.inference import as_text_if_unknown, merge_fields, text_type
from dstream.kernel.schemas import canonical
from dstream.kernel.spelling import PLAIN
from dstream.kernel.text_values import without_null_words

_SAMPLE_FILES = 16
_REMEDY = 'Pass schema="name type, ...".'


def infer_schema(files: Files, checkpoint: Storage | None) -> pa.Schema:
    """Read the start of up to 16 files, spread evenly from the first to the last."""
    listed = files.watched.files(checkpoint)
    names = sorted((name for name, stat in listed.items() if stat.size), key=natural_order)
    places = sorted({at * (len(names) - 1) // (_SAMPLE_FILES - 1) for at in range(_SAMPLE_FILES)}) if names else []
    fields: list[pa.Field] = []
    for name in (names[at] for at in places):
        try:
            with files.blaming(name), contextlib.suppress(FileNotFoundError, Changed, NotWhole):
                fields = merge_fields([*fields, *files.open(name, listed[name].size).infer()])
        except InputError as error:
            raise JobError(f"cannot infer a schema: {error}") from None
    if not fields:
        what = f"whole {files.reader_type.format} record" if names else "file"
        raise JobError(f"there is no {what} at {files.watched.url} to infer a schema from.", _REMEDY)
    own = {field.name.lower() for field in fields}
    fields += [field for field in folder_fields(names) if field.name.lower() not in own]
    known = [field.with_type(as_text_if_unknown(field.type)) for field in fields]
    if unknown := [field.name for field, text in zip(fields, known, strict=True) if field.type != text.type]:
        log.warning("no value shows the type of %s, so it is read as text. %s", ", ".join(unknown), _REMEDY)
    return canonical(pa.schema(known))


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
