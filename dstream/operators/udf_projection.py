"""A filter or a projection that calls Python functions (UDFs).

It is a query of its own. If it were fused with the steps before it, DuckDB could call a function on a row that one of
them drops.
"""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.execution.functions import Fingerprint, captured_by, code_fingerprint, given
from dstream.expr import udfs
from dstream.operators.projection import Projection


@dataclass(frozen=True)
class UdfProjection:
    """The narrow step."""

    step: Projection
    functions: udfs.Udfs

    def __call__(self, task: Task, index: int, data: Any) -> pa.Table:
        rows = materialize(data)
        with udfs.scope(self.functions, self.step.label, task.origin):
            return materialize(self.step(task, index, rows))


def udf_fingerprint(label: str, functions: udfs.Udfs) -> Fingerprint:
    """That of a step, with the types and the code of the functions that it calls. An object's code is its method's."""
    own = [udf.code.value for udf in functions.values()]
    declared = [f"{name} {udf.signature.returns}" for name, udf in functions.items()]
    code = code_fingerprint(*own, *(type(fn).__call__ for fn in own), method=" ".join([label, *declared]))
    return given(code, **captured_by(label))
