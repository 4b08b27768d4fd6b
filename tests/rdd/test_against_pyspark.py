"""Results and signatures equal those recorded from PySpark."""

import inspect
import json
import re

import pytest

from dstream import RDD, Accumulator, DaskContext, SparkConf
from dstream.rdd.summaries import StatCounter
from tests.errors import raises
from tests.rdd import cases
from tests.rdd.record import RECORDED, signatures

PYSPARK = json.loads(RECORDED.read_text())
LEFT_OUT = {
    *("saveAsHadoopFile", "saveAsHadoopDataset", "saveAsNewAPIHadoopFile", "saveAsNewAPIHadoopDataset"),
    *("saveAsSequenceFile", "barrier", "withResources"),
}
ON_A_CLUSTER = [
    *("union", "zip_numbers", "pipe", "named_tuple_keys", "aggregate_by_key", "cogroup", "lookup_sorted", "stats"),
    *("local_iterator", "tree_aggregate", "histogram_of_text", "random_split", "variables_in_a_loop", "accumulators"),
    *("rows_are_copies", "broadcasts", "caching", "checkpoints", "text_compressed", "whole_files", "save_text"),
]

pytestmark = pytest.mark.filterwarnings("ignore:Use mapPartitionsWithIndex")


@pytest.mark.parametrize("name", cases.CASES)
def test_a_case_gives_what_pyspark_gave(name, sc, tmp_path):
    assert cases.answer(cases.CASES[name], sc, tmp_path) == PYSPARK["answers"][name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_A_CLUSTER)
def test_a_case_gives_the_same_on_a_cluster(name, client, tmp_path):
    with DaskContext(client) as sc:
        assert cases.answer(cases.CASES[name], sc, tmp_path) == PYSPARK["answers"][name]


def test_every_method_has_a_case():
    used = set(re.findall(r"\w+", inspect.getsource(cases)))
    assert set(PYSPARK["signatures"]["RDD"]) - used == {*LEFT_OUT, "toDF"}  # Its cases are among those of DataFrames.


@pytest.mark.parametrize("cls", [RDD, SparkConf, Accumulator, StatCounter])
def test_every_method_has_pysparks_signature(cls):
    wanted = {name: text for name, text in PYSPARK["signatures"][cls.__name__].items() if name not in LEFT_OUT}
    assert {name: signatures(cls).get(name) for name in wanted} == wanted


def test_the_contexts_methods_have_pysparks_signatures():
    ours = {name: text for name, text in signatures(DaskContext).items() if not text.startswith("*args")}
    assert ours == {name: PYSPARK["signatures"]["SparkContext"][name] for name in ours}


@pytest.mark.parametrize("name", sorted(LEFT_OUT))
def test_a_method_that_is_left_out_names_what_to_use(name, sc):
    with raises("UNSUPPORTED_FEATURE", rf"{name} needs .*\n  Use "):
        getattr(sc.range(1), name)("anything")
