"""Ctrl-C at each point of a command's start-up, sent to its process group as a terminal sends it."""

import os
import signal

import psutil
import pytest

from tests.cli.support import await_file, dstream, finish, launch, write
from tests.engine.support import eventually

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs process groups")

JOB = """
from dstream import StreamingContext

ssc = StreamingContext()
ssc.queueStream([[1]]).pprint()
ssc.start()
ssc.awaitTermination()
"""

ON_IMPORT = """
import os, signal, sys

def on_import(event, arguments):
    if event == "import" and arguments[0] == {module!r} and {when} and not os.path.exists("fired"):
        open("fired", "w").close()
        os.killpg(0, signal.SIGINT)

sys.addaudithook(on_import)
"""


def interrupted_on_import(folder, module, *arguments, when="True"):
    write(folder / "job.py", JOB)
    write(folder / "site/sitecustomize.py", ON_IMPORT.format(module=module, when=when))
    path = os.pathsep.join([str(folder / "site"), os.environ.get("PYTHONPATH", "")])
    process = launch(folder, *arguments, PYTHONPATH=path)
    assert finish(process, 130) == ("", "") and (folder / "fired").exists()
    return process


@pytest.mark.parametrize(
    ("module", "arguments"),
    [("numpy", ["run", "job.py"]), ("duckdb", ["inspect", "ckpt"]), ("fsspec", ["savepoint", "ckpt", "copy"])],
)
def test_while_the_command_is_being_imported(tmp_path, module, arguments):
    interrupted_on_import(tmp_path, module, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["True", "'--multiprocessing-fork' in sys.orig_argv"], ids=["driver", "worker"])
def test_while_the_cluster_starts(tmp_path, when):
    process = interrupted_on_import(tmp_path, "distributed", "run", "job.py", "--workers", 2, when=when)

    def is_left(other):
        try:
            return os.getsid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE
        except (OSError, psutil.Error):
            return False

    eventually(lambda: not any(map(is_left, psutil.process_iter())))


@pytest.mark.parametrize("command", ["run", "explain"])
@pytest.mark.parametrize("handling", ["raise", "raise ImportError('a library has lost its way')", "pass"])
@pytest.mark.slow
def test_while_the_script_imports_its_libraries(tmp_path, command, handling):
    wait = "import time\ntry:\n    open('waiting', 'w').close()\n    time.sleep(200)\nexcept KeyboardInterrupt:\n    "
    write(tmp_path / "job.py", f"{wait}{handling}\n{JOB}")
    process = launch(tmp_path, command, "job.py")
    await_file(process, tmp_path / "waiting")
    os.killpg(process.pid, signal.SIGINT)
    output, messages = finish(process, 130)
    assert not messages and "Time:" not in output


def test_while_a_finaliser_runs(tmp_path):
    script = """
        import os, signal, time

        class Litter:
            def __del__(self):
                os.killpg(0, signal.SIGINT)
                time.sleep(200)

        Litter()
        time.sleep(200)
    """
    write(tmp_path / "job.py", script)
    assert dstream(tmp_path, "run", "job.py", status=130) == ("", "")


@pytest.mark.parametrize(
    ("then", "status"), [("pass", 0), pytest.param("raise ConnectionError('away')", 1, marks=pytest.mark.slow)]
)
def test_while_the_checkpoint_is_being_opened(tmp_path, then, status):
    interrupting = f"""
        import os, signal
        from dstream.checkpoint.log import Log

        def job(log, real=Log.job):
            if not os.path.exists("fired"):
                open("fired", "w").close()
                os.killpg(0, signal.SIGINT)
            {then}
            return real(log)

        Log.job = job
    """
    write(tmp_path / "interrupting.py", interrupting)
    write(tmp_path / "job.py", f"import interrupting\n{JOB}")
    _, messages = dstream(tmp_path, "run", "job.py", "--checkpoint", "ckpt", status=status)
    assert "Press Ctrl-C again" in messages and "Traceback" not in messages
