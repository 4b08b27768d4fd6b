"""Work that a driver does beside its batches. It is passed in, like the clock, so that a test can replay any run."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from dstream.execution.executors import BackgroundWork


class Background:
    """Daemon threads, since a request that hangs must not keep the process alive."""

    def submit(self, work: Callable[[], None]) -> BackgroundWork:
        future: Future[None] = Future()
        threading.Thread(target=_complete, args=[future, work], name="dstream-background", daemon=True).start()
        return future

    def every(self, ms: float, method: Callable[[], None], until: threading.Event) -> None:
        """Call `method` again and again, for as long as its object is in use."""
        weak = weakref.WeakMethod(method)

        def repeat() -> None:
            while not until.wait(ms / 1000) and (call := weak()):
                call()
                del call

        threading.Thread(target=repeat, name="dstream-background", daemon=True).start()


class Inline(Background):
    """For a job on a manual clock, where nothing happens by itself."""

    def submit(self, work: Callable[[], None]) -> BackgroundWork:
        future: Future[None] = Future()
        _complete(future, work)
        return future

    def every(self, ms: float, method: Callable[[], None], until: threading.Event) -> None:
        pass


def _complete(future: Future[None], work: Callable[[], None]) -> None:
    try:
        work()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(None)
