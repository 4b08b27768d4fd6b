"""Some generated queries over changing tables, and proof that the comparison sees a wrong operator."""

import re

import numpy as np
import pytest

from dstream.operators import multiset
from dstream.operators.aggregate import recomputed
from dstream.operators.join import regular, spec
from tests import oracle
from tests.changes.fuzz import case, trial


@pytest.mark.parametrize("first", oracle.slow_after(1, range(0, 60, 4)))
def test_generated_queries_give_what_duckdb_gives(first):
    assert all(map(trial, range(first, first + 4)))


# What is patched, and what a query must hold to meet the fault.
FAULTS = {
    "equal rows count once": (
        (regular, "weighted", lambda rows, weights: multiset.weighted(rows, np.sign(weights))),
        "JOIN",
    ),
    "null keys match": ((spec.JoinSpec, "can_match", lambda self, keys: np.ones(len(keys), bool)), r"k = \w+\.k$"),
    "a group keeps retracted rows": (
        (recomputed, "absent", lambda known, rows, keys: np.ones(len(rows), bool)),
        r"max\(|median\(",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, monkeypatch):
    patch, pattern = FAULTS[fault]
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError):
        for seed in range(300):
            if re.search(pattern, case(seed)[0]):
                trial(seed)
    monkeypatch.undo()
    assert trial(seed)
