"""Expect an error by its code, so that a test does not depend on the wording of a message."""

import contextlib

import pytest

from dstream.core.codes import CATALOG


@contextlib.contextmanager
def raises(code, pattern=None, *, kind=None, cause=None):
    """Like `pytest.raises`. Give a `pattern` for data in the message: a name, a value, a place or a remedy.

    The error's class must be the catalog's, or `kind`. `cause` is the code of the error that it wraps.
    """
    with pytest.raises(kind or CATALOG[code].kind, match=pattern) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    assert cause is None or caught.value.cause_code == cause, caught.value
