"""A real kernel, on loopback only."""

import pytest

from tests.views.support import FrontEnd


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
