"""Streaming DataFrames, batch by batch and across a restart."""

# ruff: noqa: E501

SETUP = """
def marked(folder="a", delay="10 seconds"):
    return kit.events(folder).withWatermark("t", delay)
def joined(how, condition="b.t BETWEEN a.t AND a.t + INTERVAL 20 SECONDS"):
    return marked().alias("a").join(marked("b").alias("b"), F.expr(f"a.k = b.k AND {condition}"), how)
def counted(key, frames, state):
    import pandas
    if state.hasTimedOut:
        (count,), _ = state.get, state.remove()
    else:
        count = sum(map(len, frames)) + (state.get[0] if state.exists else 0)
        state.update((count,))
        state.setTimeoutTimestamp(max(state.getCurrentWatermarkMs(), 1700000040000) + 25000)
    yield pandas.DataFrame({"k": [key[0]], "n": [count], "over": [state.hasTimedOut]})
ROWS = "x5 y12 x25 z", "x9 x15 y16 y40", "x19 y31 x70"
PAIRS = "x5 y10 z40", "b: x15 x26 y50 w41", "x20 w35 y75", "b: z60 y90", "b: y85 z61"
"""

STREAMS = {
    "sliding append": "marked().groupBy(F.window('t', '20 seconds', '10 seconds'), 'k').count(), 'append', *ROWS",
    "sliding update": "marked().groupBy(F.window('t', '20 seconds', '10 seconds', '3 seconds')).count(), 'update', *ROWS",
    "shifted update": "marked().groupBy(F.window('t', '20 seconds', startTime='5 seconds')).agg(F.max('v')), 'update', *ROWS",
    "windows with no watermark": "kit.events().groupBy(F.window('t', '20 seconds')).count(), 'update', *ROWS[:2]",
    "by the time itself": "marked().groupBy('t').count(), 'append', *ROWS",
    "windows of windows": "marked().groupBy(F.window('t', '10 seconds'), 'k').count().groupBy(F.window('window', '20 seconds')).sum('count'), 'append', *ROWS",
    "sessions append": "marked().groupBy('k', F.session_window('t', '10 seconds')).count(), 'append', 'x5 x15 y12 x36', 'x20 y16 y17 y40', 'x70'",
    "sessions complete": "kit.events().groupBy('k', F.session_window('t', '10 seconds')).count(), 'complete', *ROWS[:2]",
    "top complete": "kit.events().groupBy(F.struct('k').alias('s')).agg(F.sum('v').alias('n')).filter('n > 1').orderBy(F.desc('n')).limit(2), 'complete in order', *ROWS[:2]",
    "duplicates by key": "marked().dropDuplicates(['k', 'v']), 'append', 'x5 y25 z', 'w15 u16 x6'",
    "duplicates by time": "marked().distinct(), 'append', 'x5 x5 y25', 'x15 x16 y25'",
    "duplicates within": "marked().dropDuplicatesWithinWatermark(['k']), 'append', 'x5 y12 z25', 'x16 y50', 'y60 x61'",
    "static join": "other.join(kit.events().replace('x', 'a'), 'k', 'right').filter('v > 1'), 'append', ROWS[0]",
    "static join by a udf": "(e := kit.events()).join(other, (e.v > other.n) & (F.udf(str.upper)(e.k) != 'X'), 'left'), 'append', ROWS[0]",
    "inner join": "kit.events().join(kit.events('b'), 'k'), 'append', *PAIRS[:3]",
    "inner join in update": "joined('inner'), 'update', *PAIRS[:2], 'b: x20'",
    "semi join in update": "joined('semi'), 'update', *PAIRS[:2], 'b: x20'",
    "left join": "joined('left'), 'append', *PAIRS",
    "full join": "joined('full', 'b.t > a.t - INTERVAL 10 SECONDS AND b.t < a.t + INTERVAL 20 SECONDS'), 'append', *PAIRS",
    "semi join": "joined('semi'), 'append', *PAIRS[:3], 'y55'",
    "window join": "marked().select('k', F.window('t', '20 seconds')).join(marked('b').select('k', 'v', F.window('t', '20 seconds')), ['k', 'window'], 'left'), 'append', *PAIRS",
    "union": "marked().union(marked('b', '0 seconds')).groupBy(F.window('t', '20 seconds')).count(), 'append', *PAIRS[:3], 'x39 x60'",
    "union with no watermark": "marked().union(kit.events('b')).groupBy(F.window('t', '20 seconds')).count(), 'append', 'x5 y40', 'b: x15 x26'",
    "first and last": "marked().groupBy(F.window('t', '1 minute')).agg(F.first('t'), F.last('k'), F.collect_list('k')), 'update', 'x15 y5 z9', 'w7'",
    "first with no window": "marked().groupBy('v').agg(F.first('k'), F.last('k')), 'update', 'x19 y15 z17', 'w16'",
    "join and then windows": "joined('inner').groupBy(F.window('a.t', '20 seconds')).count(), 'append', 'x5 x25 y49', 'b: x15 x30 y50', 'y51', 'b: y51', 'y52'",
    "sql distinct": "kit.events().createOrReplaceTempView('events') or sql('SELECT DISTINCT k FROM events'), 'update', *ROWS[:2]",
    "state": "marked().groupBy('k').applyInPandasWithState(counted, 'k string, n long, over boolean', 'n long', 'update', 'EventTimeTimeout'), 'update', 'x5 y12 x25', 'x9 x16 z40', 'z70'",
    "limit": "kit.events().select('k').limit(3), 'append', 'x1 y2', 'z3 z4'",
}
REFUSED = {
    "append with no watermark": "kit.events().groupBy(F.window('t', '1 minute')).count(), 'append'",
    "complete with no aggregate": "kit.events(), 'complete'",
    "a sort in update": "kit.events().groupBy('k').count().orderBy('k'), 'update'",
    "a limit in update": "kit.events().limit(1), 'update'",
    "two aggregates": "kit.events().groupBy('k').count().groupBy('count').count(), 'complete'",
    "a distinct count": "kit.events().agg(F.countDistinct('k')), 'update'",
    "sessions in update": "marked().groupBy('k', F.session_window('t', '1 minute')).count(), 'update'",
    "sessions with no key": "marked().groupBy(F.session_window('t', '1 minute')).count(), 'append'",
    "an unbounded left join": "marked().join(marked('b'), 'k', 'left'), 'append'",
    "a left join in update": "joined('left'), 'update'",
    "an anti join": "joined('anti'), 'append'",
    "a table on the left": "other.join(kit.events(), 'k', 'left'), 'append'",
    "a union with a table": "kit.events().select('k').union(other.select('k')), 'append'",
    "over": "kit.events().select(F.rank().over(Window.orderBy('t'))), 'append'",
    "two watermarks": "marked().withWatermark('t', '1 minute').distinct(), 'append'",
    "a watermark on a number": "kit.events().withWatermark('v', '1 minute'), 'append'",
}
CASES = {
    **{f"refuses {name}": f"kit.run({case}, 'x1')" for name, case in REFUSED.items()},
    "refuses to count a stream": "kit.events().count()",
    **{f"stream {name}": f"kit.run({case})" for name, case in STREAMS.items()},
}
