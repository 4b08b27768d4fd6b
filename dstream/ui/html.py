"""The HTML that notebooks and the page share. All of it comes from the macros in `templates/parts.html`.

Every value is escaped, and no template marks one as safe. Colours are the text's own or translucent, to suit any theme.
"""

import functools
import shlex
from collections.abc import Sequence
from importlib import resources
from typing import Any

from dask.utils import format_bytes

from dstream.core.durations import format_us
from dstream.core.messages import count, format_time
from dstream.ui import diagram, frames
from dstream.ui.watch import ENDED

_SPARK_BARS = 60


def render(macro: str, *arguments: Any) -> str:
    """One part of a card or of the page."""
    return str(getattr(_parts(), macro)(*arguments))


def standalone(macro: str, *arguments: Any) -> str:
    """A part with its own style, for a notebook. The classes keep MathJax from typesetting what is between dollars."""
    body = render(macro, *arguments)
    return f'<div class="dstream tex2jax_ignore mathjax_ignore"><style>{asset("parts.css")}</style>{body}</div>'


@functools.cache
def asset(name: str) -> str:
    """A file of `templates/`."""
    return (resources.files("dstream.ui") / "templates" / name).read_text("utf-8")


def format_rate(rate: float) -> str:
    """Rows a second, roughly.

    >>> [format_rate(rate) for rate in (0, 0.26, 1234.5, 2_500_000)]
    ['0', '0.3', '1,234', '2.5M']
    """
    return f"{rate / 1e6:,.1f}M" if rate >= 1e6 else f"{rate:,.0f}" if rate >= 10 else f"{round(rate, 1):g}"


def _bars(values: Sequence[float]) -> str:
    """An SVG path of the newest values, in a box of 60 by 20."""
    shown = values[-_SPARK_BARS:]
    top = max(shown, default=0) or 1
    return "".join(f"M{x} 20v-{max(0.6, 20 * v / top):.1f}h.75V20z" for x, v in enumerate(shown))


@functools.cache
def _parts() -> Any:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        bars=_bars,
        bytes=format_bytes,
        counted=count,
        escaped=lambda text: "\t".join(map(frames.escaped, text.split("\t"))),
        interval=lambda ms: format_us(ms * 1000),
        ms=frames.format_ms,
        number="{:,}".format,
        quoted=shlex.quote,
        rate=format_rate,
        time=lambda us: format_time(us).partition(".")[0],
    )
    return environment.from_string(asset("parts.html"), {"diagram": diagram, "ENDED": ENDED}).module
