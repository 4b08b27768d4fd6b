"""A context with its page, and a real kernel. Both use loopback only."""

import pytest

from dstream import DaskContext, StreamingContext
from tests.views.support import FrontEnd


@pytest.fixture
def ssc(tmp_path):
    sc = DaskContext("local[2]", "shop", {"dstream.retries": 0})
    with sc, StreamingContext(sc, checkpoint=tmp_path / "checkpoint") as ssc:
        yield ssc


@pytest.fixture
def page(ssc):
    with ssc.serveUI(0) as page:
        yield page


@pytest.fixture(scope="module")
def jupyter_home(tmp_path_factory):
    """Keeps the user's own kernels, profiles and history out of it."""
    home = tmp_path_factory.mktemp("jupyter")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR", "TMPDIR"):
            patch.setenv(name, str(home))
        yield home


@pytest.fixture(scope="module")
def _kernel(jupyter_home):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(startup_timeout=120, cwd=jupyter_home)
    try:
        yield FrontEnd(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture
def notebook(_kernel):
    _kernel.run("imports", "import pandas as pd, queue, threading\nfrom dstream import StreamingContext")
    yield _kernel
    _kernel.run("cleanup", "while active := StreamingContext.getActive(): active.stop()")
