"""`LabeledPoint`, the row that regressions and classifiers learn from."""

from typing import Any

from dstream.ml.linalg import Vectors, as_vector


class LabeledPoint:
    """A number to be predicted, and the vector to predict it from.

    Args:
        label: The number, which is 0 or 1 for logistic regression.
        features: A vector, or a sequence of numbers.

    >>> from dstream.ml import LabeledPoint
    >>> LabeledPoint(1, [2, 3]), LabeledPoint.parse("(1,(3,[2],[4]))"), LabeledPoint.parse("0, 2 3")
    (LabeledPoint(1.0, [2.0,3.0]), LabeledPoint(1.0, (3,[2],[4.0])), LabeledPoint(0.0, [2.0,3.0]))
    """

    def __init__(self, label: float, features: Any) -> None:
        self.label, self.features = float(label), as_vector(features)

    @staticmethod
    def parse(s: str) -> "LabeledPoint":
        """Read a point from text.

        Args:
            s: What `str` writes; or a label, a comma, and features with spaces between them.
        """
        text = s.strip()
        enclosed = text.startswith("(") and text.endswith(")")
        label, _, features = (text[1:-1] if enclosed else text).partition(",")
        try:
            if not features:
                raise ValueError("it has no features")
            return LabeledPoint(float(label), Vectors.parse(features) if enclosed else features.split())
        except ValueError as error:
            raise ValueError(f"{s[:80]!r} is not a point like (1,[2,3]) or 1,2 3: {error}") from None

    def __reduce__(self) -> Any:
        return LabeledPoint, (self.label, self.features)

    def __str__(self) -> str:
        return f"({self.label},{self.features})"

    def __repr__(self) -> str:
        return f"LabeledPoint({self.label}, {self.features})"
