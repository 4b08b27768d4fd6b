"""What a restart does after a failure, which depends on the job's checkpoint and sources."""

from dstream.graph.graph import Graph
from dstream.graph.source import SourceNode

RESUMES = "Nothing is lost: fix the cause and start the job again, and it goes on from its last commit."


def restart_advice(graph: Graph, *, temporary: bool) -> str:
    """The remedy for a job that has given up. Its checkpoint may be a `temporary` one."""
    fleeting = sorted({node.source.origin for node in graph.of_kind(SourceNode) if not node.source.replayable})
    if temporary:
        advice = (
            "Fix the cause. This job has no checkpoint, so a new run begins afresh, with no state and no record of "
            "what it has read or written. Give it one, with checkpoint= or --checkpoint, to resume after a failure."
        )
    elif fleeting:
        advice = "Fix the cause and start the job again, and it goes on from its last commit."
    else:
        return RESUMES
    which = "what it has sent" if temporary else "what no batch has taken yet, or is sent while the job is down,"
    return advice + "".join(f" A {origin} cannot be read again, so {which} is lost." for origin in fleeting)
