"""The command line's grammar and exit status: 0 done, 1 the job failed or a replay differs, 2 wrong usage.

The commands are imported only once Ctrl-C is being handled, since that takes a while.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from datetime import UTC, datetime

import dstream
from dstream.cli import interrupts


def main(arguments: Sequence[str] | None = None) -> int:
    interrupts.interrupted = False
    try:
        with interrupts.handled_by(interrupts.interrupt):
            with interrupts.handled_by(interrupts.exit_at_once):  # An import would turn it into some other error.
                parser = _parser()
            status = _run(parser, list(sys.argv[1:] if arguments is None else arguments))
    except BaseException as error:
        if interrupts.interrupted or isinstance(error, KeyboardInterrupt):
            return interrupts.STATUS
        raise
    return interrupts.STATUS if interrupts.interrupted else status


def _run(parser: argparse.ArgumentParser, ours: list[str]) -> int:
    from dstream.cli.reporting import UsageError, report
    from dstream.core.errors import DStreamError

    split = ours.index("--") if "--" in ours else len(ours)
    options, unknown = parser.parse_known_args(ours[:split])
    if unknown:
        hint = " (the job's own arguments go after --)" if hasattr(options, "job") else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    options.job_arguments = ours[split + 1 :]
    if getattr(options, "pyspark", False):
        importlib.import_module("dstream.spark.aliasing").install()
    try:
        return options.command(options)
    except UsageError as error:
        parser.error(str(error))
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (DStreamError, OSError) as error:
        report(error)
        return 1


def _count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _batch(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a batch's number; they count from 0")
    return int(text)


def _replan(text: str) -> tuple[str, int]:
    name, _, batch = text.rpartition(":")
    if not name or not batch.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a source's name and a batch, such as files-orders:17")
    return name, int(batch)


def _time_ms(text: str) -> int:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as '2024-01-05 22:00'") from None
    return round((time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp() * 1000)


def _parser() -> argparse.ArgumentParser:
    from dstream.cli import inspect, run
    from dstream.graph.rejects import REASONS

    importlib.import_module("dstream.api.public")
    parser = argparse.ArgumentParser(prog="dstream", description="Exactly-once stream processing on Dask.")
    parser.add_argument("--version", action="version", version=f"dstream {dstream.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    running = commands.add_parser("run", help="run a job, or resume it from its checkpoint")
    _add_script(running)
    _add_running(running)
    running.add_argument("--until-idle", action="store_true", help="stop once the input that is there is used up")
    running.add_argument("--finish", action="store_true", help="--until-idle, then close every window for good")
    running.add_argument("--ui", metavar="[HOST:]PORT", help="serve a live page and metrics; on loopback by default")
    running.add_argument("--standby", action="store_true", help="wait until no other driver is running the checkpoint")
    replan = "drop a source's planned input for one batch, and go on with what is left of it"
    running.add_argument("--replan", metavar="NAME:BATCH", type=_replan, action="append", default=[], help=replan)
    accept = "confirm, at the batch that the error names, that the job drops all of its sinks or brings one back"
    running.add_argument("--accept-sink-change", metavar="BATCH", type=int, help=accept)
    running.set_defaults(command=run.run)
    explain = commands.add_parser("explain", help="show a job's steps and stages")
    _add_script(explain)
    explain.set_defaults(command=run.explain)

    again = commands.add_parser("replay", help="run retained batches again, under the same or edited code")
    _add_script(again, needs_checkpoint=True)
    again.add_argument("--from", dest="first", metavar="N", type=_batch, required=True, help="the first batch")
    again.add_argument("--to", dest="last", metavar="M", type=_batch, help="the last batch; by default the newest")
    again.add_argument("--into", metavar="DIR", required=True, help="a new folder, which takes all output")
    again.add_argument("--diff", action="store_true", help="compare with what was committed; exit 1 on a difference")
    again.add_argument("--callbacks", action="store_true", help="call foreachRDD, foreachBatch and pprint too")
    _add_running(again)
    again.set_defaults(command=inspect.replay)

    saved = argparse.ArgumentParser(add_help=False)
    saved.add_argument("checkpoint", metavar="CHECKPOINT")
    shown = argparse.ArgumentParser(add_help=False, parents=[saved])
    shown.add_argument("--limit", metavar="N", type=_count, help="show so many rows")
    shown.add_argument("--json", action="store_true", help="print JSON, with every row unless there is a --limit")

    listing = commands.add_parser("inspect", parents=[shown], help="list a checkpoint's steps and batches")
    which = listing.add_mutually_exclusive_group()
    which.add_argument("--since", metavar="TIME", type=_time_ms, help="list batches from this time, by default UTC")
    which.add_argument("--batch", metavar="N", type=_batch, help="show what one batch read and did")
    listing.set_defaults(command=inspect.inspect)

    state = commands.add_parser("state", parents=[shown], help="show one step's state")
    state.add_argument("name", metavar="NAME")
    state.add_argument("--batch", metavar="N", type=_batch, help="as it was after this batch")
    state.add_argument("--where", metavar="SQL", help="only the rows that meet this condition")
    state.add_argument("--job", metavar="JOB.py", help="the script, if the state holds objects of its classes")
    state.set_defaults(command=inspect.state)

    rejected = commands.add_parser("rejected", parents=[shown], help="show a job's rejected rows (dead letters)")
    rejected.add_argument("--reason", choices=REASONS, help="only rows with this reason")
    rejected.add_argument("--from", dest="first", metavar="N", type=_batch, default=0, help="only from this batch on")
    rejected.add_argument("--to", dest="last", metavar="M", type=_batch, help="only up to this batch")
    rejected.add_argument("--export", metavar="DIR", help="write them to a new folder, as files to fix and feed in")
    rejected.set_defaults(command=inspect.rejected)

    savepoint = commands.add_parser("savepoint", parents=[saved], help="copy a checkpoint, for a new job to start from")
    savepoint.add_argument("destination", metavar="DEST", help="a new folder")
    savepoint.add_argument("--batch", metavar="N", type=_batch, help="as it was after this batch")
    savepoint.set_defaults(command=inspect.savepoint)
    return parser


def _add_script(parser: argparse.ArgumentParser, *, needs_checkpoint: bool = False) -> None:
    parser.add_argument("job", metavar="JOB.py", help="an ordinary script; its own arguments go after --")
    parser.add_argument("--pyspark", action="store_true", help="run a PySpark program: `import pyspark` gives dstream")
    where = "where the job keeps its state: a path or an fsspec URL"
    parser.add_argument("--checkpoint", metavar="URL", required=needs_checkpoint, help=where)
    parser.add_argument("--partitions", metavar="N", type=_count, help="a fixed number of partitions")
    parser.add_argument("--conf", metavar="FILE", help="a YAML file of Dask configuration, with settings under dstream")


def _add_running(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    where.add_argument("--workers", metavar="N", type=_count, help="run on N worker processes on this machine")
    parser.add_argument("--reset", metavar="NAME", action="append", default=[], help="drop one step's saved state")
