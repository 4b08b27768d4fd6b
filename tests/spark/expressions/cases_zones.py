"""Times in a session whose zone is not UTC."""

from tests.spark.expressions import cases_sql

SETTINGS = [{"spark.sql.session.timeZone": zone} for zone in ["America/New_York", "+05:30"]]
CASES = [case for case in cases_sql.CASES if case.startswith(("e('ts", 'e("ts', "e('dt", "e('CAST(ts", 'e("TIMESTAMP'))]
