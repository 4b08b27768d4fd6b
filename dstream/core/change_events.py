"""The hidden columns with which a source's rows say how they change a table. They go no further than its upsert."""

from dstream.core.columns import PREFIX

GONE = f"{PREFIX}gone"
"""Whether the row deletes its key."""

LOG_POSITION = LSN, COMMIT_TIME, TRANSACTION = f"{PREFIX}lsn", f"{PREFIX}commit_time", f"{PREFIX}transaction"
"""Where a change stands in PostgreSQL's log, as three int64s. They are null for any other row."""

MESSAGE_KEY = f"{PREFIX}raw_key"
"""The bytes of a message's key, where different bytes can be read as the same values of the key's columns."""

LEAVE_KEY_OUT = "Leave key= out, so that the message's whole key identifies the row, and use a new checkpoint."


def unavailable(column: str) -> str:
    """Whether the row leaves a column as it was, without saying what it holds."""
    return f"{PREFIX}unavailable {column}"
