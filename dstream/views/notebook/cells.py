"""The kernel that this process is, if it is one, and the cell that it is running."""

import sys
from typing import Any, NamedTuple


class Cell(NamedTuple):
    """One run of a cell. Not every front end gives its cells an `id`. `header` addresses output to that run."""

    id: str | None
    source: str
    header: dict[str, Any]

    def is_rerun_by(self, later: "Cell") -> bool:
        """Whether `later` is another run of the same cell."""
        return self.header != later.header and (self.id == later.id if self.id else self.source == later.source)


def kernel_shell() -> Any:
    """IPython's shell in a Jupyter kernel, and `None` anywhere else, IPython in a terminal included."""
    shell = sys.modules["IPython"].get_ipython() if hasattr(sys.modules.get("IPython"), "get_ipython") else None
    return shell if hasattr(shell, "kernel") and hasattr(shell, "get_parent") else None


def current_cell() -> Cell:
    """In a kernel: the cell that is running, or else the one that ran last."""
    request = kernel_shell().get_parent()
    return Cell(
        request.get("metadata", {}).get("cellId"), request.get("content", {}).get("code", ""), request.get("header", {})
    )


def on_event(event: str, callback: Any) -> None:
    """Have IPython call `callback` at `event`, once however often this is called."""
    kernel_shell().events.register(event, callback)
