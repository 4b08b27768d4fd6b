"""The methods of `DStream` that keep a value for each key from batch to batch."""

from typing import Any

from dstream.api.dstreams.base import DStreamBase, Function, Stream, describe
from dstream.core.durations import Duration, to_us
from dstream.execution.functions import given
from dstream.operators.python.nodes import KeyedState
from dstream.operators.python.state import MapWithState, PythonState, UpdateByKey
from dstream.rdd.rdd import RDD


class StateSteps(DStreamBase):
    """State is pickled in the checkpoint. `initialRDD`, an RDD or a list of `(key, state)`, is used only once."""

    def updateStateByKey(
        self, updateFunc: Function, numPartitions: int | None = None, initialRDD: Any = None
    ) -> Stream:
        """At every batch, for every key, set the state to `updateFunc(values, state)` and emit `(key, state)`.

        A new key's state is `None`, and returning `None` forgets the key.

        >>> pairs = ssc.queueStream([[("a", 1)], [("b", 2)], [("a", 3)]])
        >>> batches(pairs.updateStateByKey(lambda values, total: sum(values) + (total or 0)))
        [[('a', 1)], [('a', 1), ('b', 2)], [('a', 4), ('b', 2)]]
        """
        label, fingerprint = describe("updateStateByKey", [updateFunc])
        return self._keep(
            UpdateByKey("updateStateByKey", label, self._num_partitions(numPartitions)),
            updateFunc,
            fingerprint,
            initialRDD,
        )

    def mapWithState(
        self, fn: Function, ttl: Duration | None = None, numPartitions: int | None = None, initialRDD: Any = None
    ) -> Stream:
        """For each key in the batch, call `output, state = fn(key, values, state)` and emit `output`.

        A state of `None` forgets the key, and so does having no input for `ttl`. Other keys cost nothing.

        >>> def total(key, values, state):
        ...     state = sum(values) + (state or 0)
        ...     return (key, state), state
        >>> batches(ssc.queueStream([[("a", 1)], [("b", 2)], [("a", 3)]]).mapWithState(total))
        [[('a', 1)], [('b', 2)], [('a', 4)]]
        """
        label, fingerprint = describe("mapWithState", [fn])
        ttl_us = None if ttl is None else to_us(ttl, "ttl")
        return self._keep(
            MapWithState(label, self._num_partitions(numPartitions), ttl_us),
            fn,
            given(fingerprint, ttl=ttl_us),
            initialRDD,
        )

    def _keep(self, operator: PythonState, fn: Function, fingerprint: str, initial: Any) -> Stream:
        if initial is not None and not isinstance(initial, RDD):
            initial = self._sc.parallelize(initial)
        dataset = None if initial is None else initial._dataset
        return self._derive(KeyedState(self._node, operator, [fn], given(fingerprint, initialRDD=initial), dataset))
