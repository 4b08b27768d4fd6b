"""What follows from a condition by logic alone, where a row counts only if the condition is true."""

from collections.abc import Callable, Iterable

from dstream.expr.calls import bare, has
from dstream.expr.syntax import Tree
from dstream.expr.trees import column_of, conjunction, conjuncts, filled, readings, varies


def factored(conditions: Iterable[Tree]) -> list[Tree]:
    """The same conditions, with whatever is in every arm of an OR taken out of it.

    >>> [bare(part) for part in factored([filled("a = b AND x OR b = a AND y")])]
    ['(a = b)', '(x OR y)']
    """
    found = []
    for condition in conditions:
        if condition["type"] != "CONJUNCTION_OR" or varies(condition):
            found.append(condition)
            continue
        arms = [{_text(part): part for part in factored(conjuncts(arm))} for arm in condition["children"]]
        common = {text: part for text, part in arms[0].items() if all(text in arm for arm in arms)}
        rests = [[part for text, part in arm.items() if text not in common] for arm in arms]
        found += common.values()
        if all(rests):
            found.append({**condition, "children": [*map(conjunction, rests)]} if common else condition)
    return found


def implied(condition: Tree, fits: Callable[[Tree], bool]) -> Tree | None:
    """A condition that is true wherever this one is, made of those of its parts that fit, if there is one.

    >>> bare(implied(filled("a = 1 AND b = 2 OR a = 3 AND b = 4"), lambda part: "b" not in bare(part)))
    '((a = 1) OR (a = 3))'
    """
    if fits(condition):
        return condition
    if condition["class"] != "CONJUNCTION":
        return None
    parts = [part for child in condition["children"] if (part := implied(child, fits))]
    if condition["type"] == "CONJUNCTION_AND":
        return conjunction(parts) if parts else None
    return {**condition, "children": parts} if len(parts) == len(condition["children"]) else None


def never_null(condition: Tree) -> set[str]:
    """Columns that cannot be null where the condition is true."""
    if condition["class"] == "CONJUNCTION":
        parts = [never_null(child) for child in condition["children"]]
        return set.union(*parts) if condition["type"] == "CONJUNCTION_AND" else set.intersection(*parts)
    if condition["type"] in ("OPERATOR_IS_NOT_NULL", "COMPARE_IN"):
        values = condition["children"][:1]
    else:
        values = [side for side, _, _ in readings(condition)]
    return set(filter(None, map(column_of, values)))


def compared_with_constants(condition: Tree) -> str | None:
    """The column, if a condition only compares one with constants."""
    if condition["type"] == "COMPARE_IN":
        ways = [(condition["children"][0], condition["children"][1:])]
    else:
        ways = [(side, [other]) for side, _, other in readings(condition)]
    return next((column_of(side) for side, others in ways if not any(has(x, "COLUMN_REF") for x in others)), None)


def _text(condition: Tree) -> str:
    """A text that is the same from whichever end a comparison is written."""
    ways = [bare(filled(f"x {sign} y", x=side, y=other)) for side, sign, other in readings(condition)]
    return min(ways, default="") or bare(condition)
