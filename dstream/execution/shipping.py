"""A task as a cluster's worker gets it: pickled, and with a ticket.

Code is loaded inside the task, where a missing module fails the task and not the worker. A failure is returned, not
raised: the driver reports it once, and workers would each log it with the user's rows.
"""

import contextlib
import pickle
import sys
import traceback
from collections.abc import Callable

from dstream.core import pickles
from dstream.core.errors import DStreamError, UserCodeError
from dstream.execution.allocators import ALLOCATORS
from dstream.execution.cluster.dask_cleanup import tidy_when_due
from dstream.execution.cluster.handshake import Ticket, admit
from dstream.execution.execution import Result, TaskKey, first_failure, run_task


def run_shipped(
    key: TaskKey, ticket: Ticket, catalog: pickles.Catalog, program: bytes, expression: bytes, *inputs: Result
) -> Result:
    with pickles.using(catalog):
        return first_failure(inputs) or guarded(
            ticket, lambda at: run_task(key, program, expression, *inputs, worker=at)
        )


def guarded(ticket: Ticket, work: Callable[[str], Result]) -> Result:
    """Call `work(this worker's address)`, if the worker is admitted."""
    try:
        return work(admit(ticket))
    except Exception as error:
        trace = error.trace if isinstance(error, UserCodeError) else "".join(traceback.format_exception(error))
        return Result(None, {}, failure=(_portable(error), trace))
    finally:
        worker = sys.modules["distributed"].get_worker()
        ALLOCATORS.after_task(worker)
        tidy_when_due(worker)


def _portable(error: Exception) -> Exception:
    """A copy of `error` that the driver can surely unpickle."""
    if isinstance(error, DStreamError) or type(error).__module__ == "builtins":
        with contextlib.suppress(Exception):
            return pickle.loads(pickle.dumps(error))
    return RuntimeError(f"{type(error).__name__}: {error}")
