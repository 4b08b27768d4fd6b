"""The fraud example gives what a plain loop over the sorted payments gives."""

import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "fraud.py"


def expected_alerts(payments):
    watched_until, blocked_until, never = {}, {}, pd.Timestamp.min
    for card, time, amount in payments.sort_values("time", kind="stable").itertuples(index=False):
        if time < blocked_until.get(card, never):
            yield card, time, "declined"
        elif time < watched_until.get(card, never) and amount >= 500:
            blocked_until[card] = time + pd.Timedelta("1h")
            yield from [(card, time, "blocked"), (card, blocked_until[card], "released")]
        elif amount < 1:
            watched_until[card] = time + pd.Timedelta("10min")


@pytest.mark.slow
def test_the_example_blocks_and_releases_each_stolen_card(tmp_path):
    command = [sys.executable, "-m", "dstream", "run", EXAMPLE, "--checkpoint", "ckpt", "--finish", "--", "alerts"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    alerts = pd.read_parquet(tmp_path / "alerts")[["card", "time", "event"]]
    payments = runpy.run_path(str(EXAMPLE))["make_payments"]()
    assert Counter(alerts.itertuples(index=False, name=None)) == Counter(expected_alerts(payments))
    assert min(alerts["event"].value_counts()[["blocked", "declined", "released"]]) >= 12
