"""The workloads' input. The same seed and scale give the same bytes."""

import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

CAMPAIGNS = "campaigns.csv"


@dataclass(frozen=True)
class Input:
    """`write(folder, random, scale)` fills a folder whose name is `name`. Tables to join go beside that folder."""

    name: str
    write: Callable
    files_per_batch: int = 1


def _words(folder, random, scale):
    """Lines of ten words, of which the nth most common is n times rarer than the first."""
    vocabulary = pa.array([f"w{1000 + 8000 * rank:x}" for rank in range(50_000)])
    weights = 1 / np.arange(1, len(vocabulary) + 1)
    for number in range(40):
        ranks = random.choice(len(vocabulary), (10, round(100_000 * scale)), p=weights / weights.sum())
        lines = pc.binary_join_element_wise(*map(vocabulary.take, ranks), " ")
        _write_lines(folder / f"{number:04}.txt", lines)


def _ads(folder, random, scale):
    """The events of the Yahoo streaming benchmark. Each file covers ten seconds."""

    def names(count):
        return pa.array([str(uuid.UUID(bytes=random.bytes(16))) for _ in range(count)])

    def field(name, values):
        return f'"{name}":"', pa.array(values).take(random.integers(len(values), size=rows)), '",'

    rows, ads, users = round(200_000 * scale), names(1000), names(10_000)
    owners = pa.table({"ad_id": ads, "campaign_id": names(100).take(np.arange(len(ads)) % 100)})
    pyarrow.csv.write_csv(owners, folder.with_name(CAMPAIGNS))
    for number in range(40):
        times = pa.array(1_700_000_000_000 + number * 10_000 + np.arange(rows) * 10_000 // rows)
        pieces = (
            *("{", *field("user_id", users), *field("page_id", users), *field("ad_id", ads)),
            *field("ad_type", ["banner", "mail", "mobile", "modal", "sponsored-search"]),
            *field("event_type", ["click", "purchase", "view"]),
            *('"event_time":', times.cast(pa.string()), ',"ip_address":"192.0.2.1"}'),
        )
        _write_lines(folder / f"{number:04}.json", pc.binary_join_element_wise(*pieces, ""))


def _tick(folder, random, scale):
    _write_keys(folder, random.integers(100, size=(max(6, round(100 * scale)), 1000)))


def _state(keys, batches, folder, random, scale):
    """The first file has every key once."""
    keys, batches = round(keys * scale), max(6, round(batches * scale))
    _write_keys(folder, [random.permutation(keys), *random.integers(keys, size=(batches, 10_000))])


def _write_keys(folder, files):
    for number, keys in enumerate(files):
        pq.write_table(pa.table({"k": keys, "v": np.ones_like(keys)}), folder / f"{number:04}.parquet")


def _write_lines(path, lines):
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0]
    path.write_bytes(text.as_buffer().to_pybytes() + b"\n")


WORDS = Input("words", _words, files_per_batch=4)
ADS = Input("ads", _ads, files_per_batch=4)
TICK = Input("tick", _tick)
STATE = Input("state", functools.partial(_state, 10_000_000, 30))
LONG_STATE = Input("long-state", functools.partial(_state, 10_000_000, 500))
SMALLER_STATE = Input("smaller-state", functools.partial(_state, 1_000_000, 6))
