from dstream.spark.sql import SparkSession
from tests.errors import raises


def test_a_missing_function_that_is_often_imported_is_refused_only_when_it_is_called():
    from dstream.spark.sql.functions import input_file_name

    with raises("UNSUPPORTED_FEATURE", "input_file_name"):
        input_file_name()


def test_a_table_cannot_be_written_by_name():
    spark = SparkSession.builder.master("local[1]").getOrCreate()
    try:
        with raises("UNSUPPORTED_FEATURE", r"save\(\)"):
            spark.range(1).write.saveAsTable("numbers")
    finally:
        spark.stop()
