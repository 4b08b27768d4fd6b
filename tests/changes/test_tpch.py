"""TPC-H's queries, with every table changing, against DuckDB after every batch."""

import random

import pytest

from benchmarks.tpch.tables import PYTHON, Tables, generate
from tests import oracle
from tests.conftest import require_program

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    python, folder = require_program(str(PYTHON)), tmp_path_factory.mktemp("tpch")
    return lambda scale: generate(scale, folder / str(scale), python)


@pytest.mark.parametrize("number", range(1, 23))
def test_a_query_stays_right(generated, tmp_path, number):
    scale = 0.03 if number == 17 else 0.01  # Below that, no part is of the kind that it asks for.
    tables, answers = Tables(generated(scale), number, number), []
    shares = iter([None, None, 0.02, 0.2, 0.02, 0.1])
    for partitions in random.Random(number).sample([None, 2, 3], 3):
        with oracle.context(tmp_path, partitions=partitions, now_ms=oracle.NOW_MS + len(answers)) as ssc:
            view = tables.stream(ssc).toMemory()
            for _ in range(2):
                if (share := next(shares)) is None:
                    tables.load(len(answers), 2)
                else:  # The least tables change only in the last batch, as a lost region leaves little to compare.
                    sizes = {name: len(rows) for name, rows in tables.rows.items()}
                    tables.change(
                        {name: max(int(size * share), 2) for name, size in sizes.items() if size > 25 or share == 0.1}
                    )
                ssc.step()
                answers.append(tables.answer())
                oracle.assert_same(view.toArrow(), answers[-1])
    assert len({str(answer.to_pylist()) for answer in answers}) > 1
