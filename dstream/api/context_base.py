"""To be deleted with the mixins of `TableStream` and `DStream`, whose annotations name it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dstream.api.context import StreamingContext as ContextBase
else:
    ContextBase = object

__all__ = ["ContextBase"]
