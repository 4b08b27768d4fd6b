"""What `docs/deploying.md` says of TLS and of a full bucket, against real servers."""

import json
import subprocess
import urllib.request
from pathlib import Path

import pytest

from benchmarks.processes import Processes
from dstream import Checkpoint
from dstream.testing import ManualClock, jobOf, setClock
from tests.cli import support as command
from tests.conftest import free_port, require_program
from tests.engine.support import START_MS, as_totals, context, expected_totals, totals
from tests.engine.test_early_outages import JOB

pytestmark = pytest.mark.slow

TLS = Path(__file__).parents[2] / "conf/tls.yaml"


def certify(folder):
    """An authority, and from it a certificate for each kind of process."""
    (certs := folder / "certs").mkdir(parents=True)
    new = [require_program("openssl"), "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "group:P-256"]
    for name in ("ca", "scheduler", "worker", "driver"):
        signer = ["-addext", "keyUsage=keyCertSign"] if name == "ca" else ["-CA", "ca.pem", "-CAkey", "ca.key"]
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*new, *signer, *files], cwd=certs, check=True, capture_output=True)


def test_the_tls_example_runs_a_job_and_a_driver_of_another_authority_is_refused_at_once(tmp_path, monkeypatch):
    for folder in (tmp_path, stranger := tmp_path / "stranger"):
        certify(folder)
        command.write(folder / "job.py", JOB)
    monkeypatch.setenv("DASK_CONFIG", str(TLS))
    with Processes(tmp_path) as cluster:
        cluster.address = cluster.address.replace("tcp://", "tls://")
        cluster.start_worker("one")
        arguments = ["run", "job.py", "--until-idle", "--checkpoint", "ckpt", "--scheduler", cluster.address]
        assert command.dstream(tmp_path, *arguments)[0].split()[0] == "3"
        messages = command.dstream(stranger, *arguments, status=1)[1]
    assert "is waiting" not in messages and "certificate" in messages.lower()


@pytest.mark.parametrize(("config", "cause"), [(None, "none are set"), (TLS, "cannot be loaded")])
def test_a_driver_without_its_certificates_is_refused_at_once(tmp_path, monkeypatch, config, cause):
    command.write(tmp_path / "job.py", JOB)
    if config:
        monkeypatch.setenv("DASK_CONFIG", str(config))
    messages = command.dstream(tmp_path, "run", "job.py", "--scheduler", f"tls://127.0.0.1:{free_port()}", status=1)[1]
    assert cause in messages and "is waiting" not in messages


def set_quota(minio, bucket, size):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    url = f"{minio['endpoint_url']}/minio/admin/v3/set-bucket-quota?bucket={bucket.removeprefix('s3://')}"
    body = json.dumps({"quota": size, "size": size, "quotatype": "hard"}).encode()
    signed = AWSRequest("PUT", url, data=body)
    S3SigV4Auth(Credentials(minio["key"], minio["secret"]), "s3", "us-east-1").add_auth(signed)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(url, body, dict(signed.headers), method="PUT"), timeout=200).close()


def test_a_full_bucket_is_waited_for_until_there_is_room(minio, bucket, caplog):
    class MakingRoom(ManualClock):
        def wait(self, ms, interrupt):
            super().wait(ms, interrupt)
            if jobOf(ssc).waiting and ms >= 400:
                set_quota(minio, bucket, 0)

    with context(f"{bucket}/ckpt", options=minio, retries=0) as ssc:
        setClock(ssc, MakingRoom(START_MS))
        totals(ssc, 3).toMemory()
        ssc.step()
        set_quota(minio, bucket, 1000)
        ssc.processAllAvailable()
    assert f"{bucket}/ckpt is full" in caplog.text and "batch 1 has gone on" in caplog.text
    assert as_totals(Checkpoint(f"{bucket}/ckpt", minio).state("takings")) == expected_totals(3)
