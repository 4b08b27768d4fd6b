"""The real command in real processes: the flights job, a cluster, S3, and the manual's walk-through."""

import re
import subprocess
import sys

import pytest

from dstream import Checkpoint
from tests.cli.support import EXAMPLES, dstream, finish, launch
from tests.history.conftest import contents
from tests.history.test_replay import SALES, sell
from tests.history.test_replay_dstreams import WORDS

pytestmark = pytest.mark.slow


def test_the_flights_job_unchanged_and_with_a_planted_bug(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "flight_data.py", tmp_path / "flights"], check=True)
    job, given = EXAMPLES / "flight_delays.py", ["--", "flights", "delays"]
    dstream(tmp_path, "run", job, "--checkpoint", "ckpt", "--finish", *given)
    before = contents(tmp_path / "ckpt", tmp_path / "delays")
    replay = ["--checkpoint", "ckpt", "--from", 0, "--diff", "--partitions", 3, "--into"]

    shown, _ = dstream(tmp_path, "replay", job, *replay, "same", *given)
    assert shown.endswith("No difference.\n") and "Mean departure delay" not in shown
    assert contents(tmp_path / "ckpt", tmp_path / "delays") == before

    # Only flights of June, the ninth file, are affected.
    bug = '    .where("month(time_hour) <> 6 OR day(time_hour) <> 15 OR dep_delay < 200")\n    .withWatermark'
    (tmp_path / "bug.py").write_text(job.read_text().replace("    .withWatermark", bug))
    shown, _ = dstream(tmp_path, "replay", "bug.py", *replay, "other", *given, status=1)
    assert shown.startswith("batch 8, ") and shown.endswith("The first is batch 8.\n")
    assert re.search(r'sink "output-delays":\n.* only as committed.*\n.*\n[-+]  2013-06-15 ', shown)
    assert contents(tmp_path / "ckpt", tmp_path / "delays") == before


@pytest.mark.parametrize("kind", ["tables", "dstreams"])
def test_what_ran_on_threads_is_replayed_on_a_cluster(shell, client, kind):
    sell(shell, job=SALES if kind == "tables" else WORDS)
    assert "No difference" in shell.replay("--scheduler", client.scheduler.address, "--partitions", 3, first=1)


def test_checkpoint_output_savepoint_and_replay_on_s3(shell, minio, bucket):
    import s3fs

    job = SALES.replace("Context()", f"Context(checkpoint='{bucket}/ckpt', storageOptions={minio})")
    shell.job(job.replace('"out"', f"'{bucket}/out', storageOptions={minio}"))
    for number, lines in enumerate(["tea,1,", "tea,-2,\ntea,x,"]):
        shell.write(f"in/{number}.csv", f"item,price,t\n{lines}\n")
    shell.run(checkpoint=None)
    files = s3fs.S3FileSystem(**minio, use_listings_cache=False)
    before = files.cat([f"{bucket}/ckpt", f"{bucket}/out"], recursive=True, on_error="omit")
    assert "No difference" in shell.replay(checkpoint=f"{bucket}/ckpt", first=1)  # With the script's keys.

    shell.edit("sales.groupBy", 'sales.where("price > 0").groupBy')
    keys = {f"FSSPEC_S3_{name.upper()}": value for name, value in minio.items()}
    replay = ["replay", "job.py", "--checkpoint", f"{bucket}/ckpt", "--from", 1, "--into", f"{bucket}/again", "--diff"]
    shown, _ = finish(launch(".", *replay, **keys), status=1)
    assert 'sink "output-out":\n  1 row only as committed' in shown

    copy = Checkpoint(f"{bucket}/ckpt", minio).savepoint(f"{bucket}/copy", 0, storageOptions=minio)
    assert copy.savepoint("local").state("totals")["total"].tolist() == [1]
    assert Checkpoint(f"{bucket}/ckpt", minio).exportRejected(f"{bucket}/mend", storageOptions=minio)
    assert b"1.csv, line 3" in files.cat(f"{bucket}/mend/reasons.csv")
    assert files.cat([f"{bucket}/ckpt", f"{bucket}/out"], recursive=True, on_error="omit") == before
