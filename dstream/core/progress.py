"""What the driver reports about each batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Progress:
    """One committed batch. Counts are keyed by step name, and rejected rows by reason."""

    batch: int
    time_ms: int
    started_ms: int
    duration_ms: float
    rows_in: Mapping[str, int] = field(default_factory=dict)
    rows_out: Mapping[str, int] = field(default_factory=dict)
    rejected: Mapping[str, int] = field(default_factory=dict)
    unmatched: Mapping[str, int] = field(default_factory=dict)
    input_bytes: int = 0
    backlog_bytes: int = 0
    watermark_us: int | None = None
