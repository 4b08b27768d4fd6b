"""The forms that input messages can have. The peers read only `json`.

Each is a context manager that takes the input topic's name. It gives a function from a row, as a tuple in the order of
`SCHEMA`, to a message's value, and the arguments with which `kafkaStream` reads that. They must be fit for JSON.
"""

import contextlib

SCHEMA = "id bigint, t bigint, page varchar, user_id varchar, ms bigint"


@contextlib.contextmanager
def as_json(topic):
    yield '{"id": %d, "t": %d, "page": "%s", "user_id": "%s", "ms": %d}'.__mod__, {"format": "json", "schema": SCHEMA}


FORMATS = {"json": as_json}
