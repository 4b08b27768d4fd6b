"""`dstream replay` of a job whose SQL calls a Python function."""

import pytest

JOB = """
    ssc = StreamingContext()
    ssc.registerFunction("taxed", lambda price: price * 2, "double")
    sales = ssc.fileStream("in", "csv", "item varchar, price double", maxFilesPerBatch=1)
    sales.groupBy("item").agg("taxed(sum(taxed(price))) AS total").changes().toFiles("out")
    ssc.start()
    ssc.awaitTermination()
"""


@pytest.mark.slow
def test_a_replay_is_the_same_until_the_function_is_edited(shell):
    for number in range(2):
        shell.write(f"in/{number}.csv", "item,price\ntea,1\n")
    shell.job(JOB)
    shell.run()
    assert 'sink "output-out" the same' in shell.replay(first=1)
    shell.edit("price * 2", "price * 3")
    assert 'sink "output-out" the same' not in shell.replay(first=1, status=1)
