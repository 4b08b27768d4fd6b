"""The command line's grammar and exit status: 0 done, 1 the job failed, 2 wrong usage."""

import argparse
import os
import sys
from collections.abc import Sequence

import dstream
from dstream.cli import look, run
from dstream.cli.reporting import UsageError, report


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command."""
    ours = list(sys.argv[1:] if arguments is None else arguments)
    split = ours.index("--") if "--" in ours else len(ours)
    parser = _parser()
    options, unknown = parser.parse_known_args(ours[:split])
    if unknown:
        hint = " (the job's own arguments go after --)" if hasattr(options, "job") else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    options.job_arguments = ours[split + 1 :]
    try:
        return options.command(options)
    except UsageError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (dstream.DStreamError, OSError) as error:
        report(error)
        return 1


def _count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dstream", description="Exactly-once stream processing on Dask.")
    parser.add_argument("--version", action="version", version=f"dstream {dstream.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    job = argparse.ArgumentParser(add_help=False)
    job.add_argument("job", metavar="JOB.py", help="an ordinary script; its own arguments go after --")
    job.add_argument("--checkpoint", metavar="URL", help="where the job keeps its state: a path or an fsspec URL")
    job.add_argument("--partitions", metavar="N", type=_count, help="a fixed number of partitions")
    job.add_argument("--conf", metavar="FILE", help="a YAML file of Dask configuration, with settings under dstream")

    running = commands.add_parser("run", parents=[job], help="run a job, or resume it from its checkpoint")
    where = running.add_mutually_exclusive_group()
    where.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    where.add_argument("--workers", metavar="N", type=_count, help="run on N worker processes on this machine")
    running.add_argument("--until-idle", action="store_true", help="stop once the input that is there is used up")
    running.add_argument("--finish", action="store_true", help="--until-idle, then close every window for good")
    running.add_argument("--reset", metavar="NAME", action="append", default=[], help="drop one step's saved state")
    run.add_options(running)
    running.set_defaults(command=run.run)
    commands.add_parser("explain", parents=[job], help="show a job's steps and stages").set_defaults(
        command=run.explain
    )

    saved = argparse.ArgumentParser(add_help=False)
    saved.add_argument("checkpoint", metavar="CHECKPOINT")
    inspect = commands.add_parser("inspect", parents=[saved], help="list a checkpoint's steps and batches")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")
    inspect.set_defaults(command=look.inspect)
    state = commands.add_parser("state", parents=[saved], help="show one step's state")
    state.add_argument("name", metavar="NAME")
    state.add_argument("--batch", metavar="N", type=int, help="as it was after this batch")
    state.set_defaults(command=look.state)
    rejected = commands.add_parser("rejected", parents=[saved], help="show the rows that a job has set aside")
    rejected.add_argument("--export", metavar="DIR", help="write them all to DIR/rejected.jsonl")
    rejected.set_defaults(command=look.rejected)
    return parser
