"""The real driver under every fault that the commit rules are meant for."""

import collections

import pytest

from dstream import CheckpointError
from tests.simulation.mutants import MUTANTS, RARELY_NEEDED
from tests.simulation.seeds import simulate
from tests.simulation.world import Faults

FAULTS = {"crash", "lost request", "lost reply", "pause", "older driver woke"}
FAULTS |= {"task run twice", "straggler", "background merge", "background request", "lease renewed", "standby"}
FAULTS |= {"full disk", "late request", "aborted file deleted"}


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 15])
def test_random_faults_change_no_result(first):
    fired = sum((simulate(seed).fired for seed in range(first, first + 15)), collections.Counter())
    assert set(fired) == FAULTS


def test_a_seed_replays_the_same_run():
    first, second = simulate(3), simulate(3)
    assert (first.fired, sorted(first.files)) == (second.fired, sorted(second.files))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1], ids=["rows", "tables"])
def test_a_crash_before_or_after_any_write_changes_no_result(seed):
    """The driver that recovers crashes too, at each of its first writes in turn."""
    places = simulate(seed, Faults(), batches=2).processes[0].places
    assert places > 40
    crashes = [simulate(seed, Faults(crashes_at=(at, at % 11)), batches=2).fired["crash"] for at in range(places)]
    # A driver that finds the job finished writes too little to reach some of those places.
    assert min(crashes) >= 1 and crashes.count(1) < 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mutate", "faults"),
    [pytest.param(m, RARELY_NEEDED.get(m), id=f"{rule}: {m.__name__}") for rule in MUTANTS for m in MUTANTS[rule]],
)
def test_the_simulation_fails_without_a_rule(mutate, faults, monkeypatch):
    """The same seed must pass with the rule, and without the faults, so that it is the rule that mattered."""
    with monkeypatch.context() as patch:
        mutate(patch)
        seed = next(seed for seed in range(1000) if fails(seed, faults) and not fails(seed, Faults()))
    assert not fails(seed, faults)


def fails(seed, faults=None):
    try:
        simulate(seed, faults, strict=False)
    except (AssertionError, CheckpointError):
        return True
    return False
