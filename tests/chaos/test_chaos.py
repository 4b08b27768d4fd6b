"""A short chaos run, with a fault of each part of the deployment."""

import pytest

from tests.chaos import faults
from tests.chaos.run import survive
from tests.conftest import require_program


@pytest.mark.slow
def test_a_job_on_a_cluster_and_s3_survives_faults(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    chosen = [
        *(faults.worker_killed, faults.driver_paused_past_a_takeover, faults.minio_and_driver_killed),
        *(faults.scheduler_killed, faults.rescaled),
    ]
    counts = survive(chosen, tmp_path, require_program("minio"), seed=1)
    assert min(counts.values()) > 0
