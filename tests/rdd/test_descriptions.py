"""What an RDD says about itself, where that is dstream's own answer and not PySpark's."""


def test_the_debug_string_lists_the_stages(sc):
    rdd = sc.range(4).keyBy(bool).groupByKey(3).setName("parity")
    assert rdd.toDebugString().decode().splitlines() == [
        f"(3) parity RDD[{rdd.id()}]",
        "stage 1 (2 tasks): range -> keyBy(bool) -> groupByKey -> shuffle into 3",
        "stage 2 (3 tasks, after 1): groupByKey",
    ]


def test_an_approximate_sum_has_exact_bounds(sc):
    total = sc.range(4).sumApprox(1000)
    assert (total, total.low, total.high, total.confidence) == (6.0, 6.0, 6.0, 1.0)


def test_take_reads_no_more_than_it_needs(sc):
    assert sc.range(10**12).take(2) == [0, 1]


def test_a_checkpoint_is_marked_at_once_and_taken_by_the_next_action(sc, tmp_path):
    sc.setCheckpointDir(tmp_path)
    rdd = sc.range(3)
    rdd.checkpoint()
    assert (rdd.is_checkpointed, rdd.isCheckpointed(), rdd.count(), rdd.isCheckpointed()) == (True, False, 3, True)
