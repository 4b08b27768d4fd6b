"""A job for each `DStream` method that adds a step. Run this on release 0.2.0 to print `fingerprints.json`."""

import json
from operator import add, sub

from dstream import DaskContext, StreamingContext
from dstream.graph.graph import Graph

JOINS = ["union", "cogroup", "join", "leftOuterJoin", "rightOuterJoin", "fullOuterJoin"]
OF_FUNCTIONS = [
    *("map", "flatMap", "filter", "mapPartitions", "mapPartitionsWithIndex", "mapValues", "flatMapValues"),
    *("reduce", "reduceByKey", "transform", "updateStateByKey", "mapWithState"),
]
# The functions are built in, so they have no bytecode, and every version of Python describes them alike.
JOBS = {
    **{name: lambda s, name=name: getattr(s, name)() for name in ("glom", "count", "countByValue", "groupByKey")},
    **{name: lambda s, name=name: getattr(s, name)(repr) for name in OF_FUNCTIONS},
    **{name: lambda s, name=name: getattr(s, name)(s.glom()) for name in JOINS},
    "filter None": lambda s: s.filter(None),
    "mapWithState ttl": lambda s: s.mapWithState(repr, 60, 3, [(1, 2)]),
    "repartition": lambda s: s.repartition(3),
    "partitionBy": lambda s: s.partitionBy(3),
    "combineByKey": lambda s: s.combineByKey(repr, add, sub),
    "transformWith": lambda s: s.transformWith(add, s.glom()),
    "toTable": lambda s: s.toTable("n bigint"),
    "window": lambda s: s.window(4, 2),
    "union of the context": lambda s: s.context().union(s, s.glom()),
    "transform of the context": lambda s: s.context().transform([s, s.glom()], repr),
}
for length in (2, 6):  # Only the longer window uses an inverse.
    JOBS |= {
        f"reduceByKeyAndWindow {length}": lambda s, n=length: s.reduceByKeyAndWindow(add, sub, n, 1, 2, bool),
        f"reduceByWindow {length}": lambda s, n=length: s.reduceByWindow(add, sub, n, 1),
        f"countByWindow {length}": lambda s, n=length: s.countByWindow(n, 1),
        f"countByValueAndWindow {length}": lambda s, n=length: s.countByValueAndWindow(n, 1),
        f"groupByKeyAndWindow {length}": lambda s, n=length: s.groupByKeyAndWindow(n, 1),
    }


def steps(job, lineages):
    """The label, default name and lineage of each of a job's steps."""
    with DaskContext("local[2]") as sc, StreamingContext(sc, 1) as ssc:
        graph = Graph([job(ssc.queueStream([[1]]))._node])
    names = (getattr(node, "default_name", None) or getattr(node, "base", "") for node in graph.nodes)
    found = getattr(graph, lineages)
    return [f"{node.label} | {name} | {found[node]}" for node, name in zip(graph.nodes, names, strict=True)]


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(steps(job, 'lineages'))}" for name, job in JOBS.items())
    print("{", ",\n".join(lines), "}", sep="\n")
