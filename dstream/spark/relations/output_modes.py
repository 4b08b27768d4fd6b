"""What Spark refuses of a streaming query, given its output mode."""

from dstream.core import codes
from dstream.spark.errors import AnalysisException, IllegalArgumentException, analysis, unsupported
from dstream.spark.relations.relation import Relation, delay_of

MODES = ("append", "update", "complete")

_IN_EACH_BATCH = "Do that to each batch, in foreachBatch."


def check(root: Relation, mode: str) -> None:
    """Refuse a query that cannot run in this mode."""
    if mode not in MODES:
        raise IllegalArgumentException(f"{mode!r} is not an output mode.", f"The modes are: {', '.join(MODES)}.")
    if not root.is_streaming:
        raise _refused("This DataFrame is not streaming, so a query cannot run it.", "Use write for a batch DataFrame.")
    steps = [each for each in root.lineage() if each.is_streaming]
    if mode == "complete" and not any(each.kind == "aggregate" for each in steps):
        raise _refused("The complete mode needs an aggregate, and this query has none.", "Use the append mode.")
    for step in steps:
        before = [each for each in step.lineage()[:-1] if each.is_streaming] if step.kind in _RULES else []
        _RULES.get(step.kind, lambda *_: None)(step, mode, before)


def evicts_state(root: Relation, mode: str) -> bool:
    """Whether a step acts on the watermark, so that a batch runs without data once that has moved."""
    return any(
        (each.kind == "aggregate" and mode != "complete")
        or each.kind == "deduplicate"
        or (each.kind == "process" and each.detail[1])
        or (each.kind == "join" and each.detail.bounds is not None)
        for each in root.lineage()
        if each.is_streaming
    )


def _refused(cause: str, remedy: str | None = None) -> AnalysisException:
    return analysis(codes.UNSUPPORTED_QUERY, cause, remedy)


def _has(steps: list[Relation], kind: str) -> bool:
    return any(each.kind == kind for each in steps)


def _stateful(step: Relation, mode: str, before: list[Relation]) -> None:
    if _has(before, "process"):
        raise _refused(f"{step.label} cannot follow applyInPandasWithState.", _IN_EACH_BATCH)
    if mode != "append" and _has(before, "aggregate"):
        raise _refused(
            f"In the {mode} mode an aggregate emits a group often, and {step.label} would take each for a new row.",
            f"Use the append mode, with a watermark. Or: {_IN_EACH_BATCH}",
        )


def _aggregate(step: Relation, mode: str, before: list[Relation]) -> None:
    grouping = step.detail
    if mode == "append" and not any(delay_of(key) is not None for key in grouping.keys):
        raise analysis(
            codes.MISSING_WATERMARK,
            "The append mode emits a group once it is final, and this aggregate has no key with a watermark.",
            "Use the update or complete mode. Or call withWatermark, and group by a window of that column.",
        )
    if grouping.is_session and mode == "update":
        raise _refused("A session window cannot be in the update mode.", "Use the append or complete mode.")
    if grouping.is_session and len(grouping.keys) == 1:
        raise _refused("A session window of a stream needs another key beside it.")
    if grouping.has_distinct:
        raise _refused("A stream cannot have a distinct aggregate.", "Use approx_count_distinct.")
    _stateful(step, mode, before)


def _deduplicate(step: Relation, mode: str, before: list[Relation]) -> None:
    if step.detail:
        _stateful(step, mode, before)


def _join(step: Relation, mode: str, before: list[Relation]) -> None:
    (left, right), how = step.inputs, step.detail.how
    if not (left.is_streaming and right.is_streaming):
        if how in ("full", *(("right",) if left.is_streaming else ("left", "semi", "anti"))):
            raise analysis(
                codes.UNSUPPORTED_JOIN,
                f"A {how} join would keep or drop a batch DataFrame's rows by what a stream may yet bring.",
                "Put the stream on the left of an inner, left, semi or anti join.",
            )
        return
    if how == "anti":
        raise analysis(codes.UNSUPPORTED_JOIN, "Two streams cannot have an anti join.", "Filter a left join instead.")
    if mode != "append" and not (mode == "update" and how in ("inner", "semi")):
        raise analysis(codes.UNSUPPORTED_JOIN, f"This join of two streams cannot be in the {mode} mode.", "Use append.")
    if how != "inner" and not step.detail.expires:
        raise analysis(
            codes.UNSUPPORTED_JOIN,
            f"A {how} join of two streams must know when a row can have no more partners.",
            "Give both sides a watermark, and join on equal event times or windows, or on a range between them.",
        )
    _stateful(step, mode, before)


def _sort(step: Relation, mode: str, before: list[Relation]) -> None:
    if mode != "complete" or not _has(before, "aggregate"):
        raise _refused("A stream can be sorted only after an aggregate, in the complete mode.", _IN_EACH_BATCH)


def _limit(step: Relation, mode: str, before: list[Relation]) -> None:
    if mode == "update":
        raise _refused("A stream cannot have a limit in the update mode.", _IN_EACH_BATCH)
    if mode == "complete" and not _has(before, "aggregate"):
        raise unsupported("a limit before the aggregate, in the complete mode", "Put it after the aggregate.")


def _process(step: Relation, mode: str, before: list[Relation]) -> None:
    if mode != step.detail[0] or _has(before, "aggregate") or _has(before, "process"):
        cause = f"{step.label} needs the {step.detail[0]} mode, and cannot follow an aggregate or another of its kind."
        raise _refused(cause)


def _union(step: Relation, mode: str, before: list[Relation]) -> None:
    if not all(each.is_streaming for each in step.inputs):
        raise _refused("A union cannot have both a streaming and a batch DataFrame.", _IN_EACH_BATCH)


def _batch_only(step: Relation, mode: str, before: list[Relation]) -> None:
    raise _refused(f"A stream cannot have {step.label}.", _IN_EACH_BATCH)


_RULES = {
    "aggregate": _aggregate,
    "deduplicate": _deduplicate,
    "join": _join,
    "sort": _sort,
    "limit": _limit,
    "process": _process,
    "union": _union,
    "batch only": _batch_only,
}
