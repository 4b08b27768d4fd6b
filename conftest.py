"""Keeps the examples in docstrings apart from each other."""

import pytest

import dstream
from dstream.testing import scratch


@pytest.fixture(autouse=True)
def _fresh_start(request):
    """Run each example in an empty folder, and stop the contexts that it leaves."""
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    earlier = list(dstream.DaskContext._active)
    yield
    while scratch._scratch:
        scratch._scratch.pop().stop()
    for sc in [sc for sc in dstream.DaskContext._active if sc not in earlier]:
        sc.stop()
