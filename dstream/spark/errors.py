"""`pyspark.errors`. Each is also one of dstream's errors, with a code.

Raise `unsupported("what")` for what Spark has and we lack, and `analysis(code, cause, remedy)` for what Spark refuses.
"""

from typing import Any

from dstream.core import codes
from dstream.core.errors import DStreamError, JobError


class PySparkException(DStreamError):
    """The base of the errors that PySpark programs catch."""

    code = "INVALID_JOB"

    def getMessage(self) -> str:
        """The cause and the remedy."""
        return str(self)

    def getCondition(self) -> str:
        """The error's code, which is dstream's and not Spark's."""
        return self.code

    getErrorClass = getCondition


class AnalysisException(PySparkException, JobError):
    """A query cannot be built."""

    code = "INVALID_JOB"


class ParseException(AnalysisException):
    """SQL text or a schema cannot be parsed."""

    code = "PARSE_ERROR"


class IllegalArgumentException(PySparkException, JobError):
    """An option or argument has a value that is not allowed."""

    code = "INVALID_ARGUMENT"


class PySparkValueError(PySparkException, ValueError):
    """An argument has a wrong value."""

    code = "INVALID_ARGUMENT"


class PySparkTypeError(PySparkException, TypeError):
    """An argument has a wrong type."""

    code = "INVALID_ARGUMENT"


class PySparkAttributeError(PySparkException, AttributeError):
    """An object has no such attribute or column."""

    code = "COLUMN_NOT_FOUND"


class StreamingQueryException(PySparkException):
    """A streaming query has failed."""

    code = "BATCH_FAILED"


def analysis(code: codes.Code[Any], cause: str, remedy: str | None = None) -> AnalysisException:
    """The error for a query that Spark would refuse too."""
    return (ParseException if code is codes.PARSE_ERROR else AnalysisException)(cause, remedy, code=code.name)


def unsupported(what: str, remedy: str | None = None) -> AnalysisException:
    """The error for a part of PySpark that is missing. `what` is a noun phrase, such as "the function soundex"."""
    return analysis(codes.UNSUPPORTED_FEATURE, f"dstream does not support {what}.", remedy)
