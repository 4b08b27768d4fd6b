"""The kernel that this process is, if it is one, and the cell that it is running."""

import os
import re
import sys
from typing import Any, NamedTuple

_CELL_FILE = re.compile(r'File "[^"\n]{0,500}?\b(\d+\.py)"|\b(\d{1,20}\.py)\b')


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
    metadata, content = request.get("metadata", {}), request.get("content", {})
    return Cell(metadata.get("cellId"), content.get("code", ""), request.get("header", {}))


def name_cells(text: str) -> str:
    """Say `In[3]` in place of the file that the kernel pretends that cell to be."""
    if ".py" not in text or (shell := kernel_shell()) is None:
        return text
    folder = os.path.dirname(shell.compile.get_code_name("", "", 0))

    def name(found: re.Match[str]) -> str:
        known = shell.compile.format_code_name(os.path.join(folder, found[1] or found[2]))
        return found[0] if known is None else " ".join(known) if found[1] else known[1]

    return _CELL_FILE.sub(name, text)


def on_event(event: str, callback: Any) -> None:
    """Have IPython call `callback` at `event`, once however often this is called."""
    kernel_shell().events.register(event, callback)
