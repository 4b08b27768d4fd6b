"""What the driver tells those who watch it."""

from collections.abc import Mapping, Sequence

from dstream.checkpoint.records import Commit, Plan
from dstream.core.progress import Progress
from dstream.execution.engine import StageTimes


class Observer:
    """Called on the driver's thread. A batch that is retried starts again; it is committed once."""

    def opened(self, commit: Commit | None) -> None:
        """The job has its checkpoint, and goes on from `commit`."""

    def batch_started(self, plan: Plan) -> None:
        """The plan is fixed."""

    def output_started(self, plan: Plan, index: int, label: str) -> None:
        """One of the job's outputs, counted in the order in which they were added, begins its work."""

    def output_ended(self, plan: Plan, index: int, label: str, error: BaseException | None) -> None:
        """That work is over."""

    def batch_ran(self, stage_times: StageTimes, rejected_files: Mapping[str, Sequence[str]]) -> None:
        """An attempt's tasks and callbacks are done. The files that it has staged are by reason, oldest rows first."""

    def batch_committed(self, progress: Progress) -> None:
        """The batch is committed and published."""
