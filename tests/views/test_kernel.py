import pytest

from tests.views.support import HOSTILE, PASSWORD, eventually

pytestmark = pytest.mark.slow

JOB = """
ssc = StreamingContext(batchDuration="50ms"{options})
view = ssc.rateStream(100).toMemory()
ssc.start()
"""


def drivers(notebook):
    return int(notebook.value("sum(thread.name == 'dstream-driver' for thread in threading.enumerate())"))


def test_card_table_and_plot_follow_the_job_and_end_with_its_last_state(notebook):
    notebook.run("job", JOB.format(options="") + "ssc")
    notebook.run("table", "view")
    notebook.run("plot", "view.plot('timestamp', 'value')")
    notebook.shows("job", "Batch time", "text/html")
    first = eventually(lambda: notebook.text("plot", "image/png"))
    eventually(lambda: notebook.text("plot", "image/png") != first)
    notebook.run("stop", "ssc.stop()")
    rows = int(notebook.value("len(view.toPandas())"))
    assert notebook.text("job").count("dstream: stopped.") == 1 and f"{rows:,} rows in" in notebook.text("job")
    assert notebook.text("table").startswith(f"{rows:,} rows")
    assert notebook.text("plot") == f"<a plot of {rows:,} rows>"
    eventually(lambda: notebook.value("any(t.name == 'dstream-displays' for t in threading.enumerate())") == "False")


def test_an_edited_cell_stops_its_own_job_before_it_runs_and_no_other(notebook):
    notebook.run("other", JOB.format(options="") + "other = ssc")
    notebook.run("job", JOB.format(options="") + "first = ssc")
    shown = notebook.run("job", "print('first is', first.status()['status'])" + JOB.format(options=", partitions=1"))
    assert "first is stopped" in shown and "stopping the job that this cell made before" in shown
    assert notebook.value("other.status()['status'] != 'stopped'") == "True"
    eventually(lambda: drivers(notebook) == 2)


def test_without_cell_ids_a_cell_is_known_by_its_text_or_its_variable(notebook):
    for options in ("", "", ", partitions=1"):
        notebook.run("job", JOB.format(options=options), with_id=False)
    eventually(lambda: drivers(notebook) == 1)


def test_another_cell_takes_a_checkpoint_over_gracefully(notebook):
    notebook.run("job", JOB.format(options=", checkpoint='shared'") + "first = ssc")
    notebook.shows("job", "Batch time", "text/html")
    shown = notebook.run("copy", JOB.format(options=", checkpoint='shared'"))
    assert "resumes after" in shown and notebook.value("first.status()['status']") == "stopped"
    assert notebook.value("(values := view.toPandas()['value'].tolist()) == list(range(len(values)))") == "True"


def test_what_the_job_prints_stays_with_its_cell_and_is_bounded(notebook):
    notebook.run(
        "job",
        """
ssc, inbox = StreamingContext(batchDuration="50ms"), queue.Queue()
def noisy(rdd):
    while not inbox.empty():
        text = inbox.get()
        print("filler\\n" * 50_000 + "driver says " + text)
        ssc.sparkContext.parallelize([text]).foreach(lambda text: print("task says " + text))
        display("shown " + text)
ssc.queueStream([]).foreachRDD(noisy)
ssc.start()
""",
    )
    notebook.run("later", "inbox.put('hello'); ssc.awaitTermination(0.3); print('mine')")
    notebook.shows("job", "task says hello")
    shown = notebook.shows("job", "shown hello")
    assert "driver says hello" in shown and len(shown) < 5000
    assert notebook.text("later").strip() == "mine"


def test_interrupting_a_wait_leaves_the_job_running(notebook):
    notebook.run("job", JOB.format(options=""))
    notebook.send("wait", "print('waiting', flush=True); ssc.awaitTermination()")
    notebook.shows("wait", "waiting")
    notebook.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in notebook.finish("wait")
    before = notebook.value("len(view.toPandas())")
    eventually(lambda: notebook.value("len(view.toPandas())") != before)


def test_interrupting_a_batch_loses_and_repeats_nothing(notebook):
    notebook.send(
        "job",
        """
ssc, hold = StreamingContext(), [True]
numbers = ssc.tableStream([pd.DataFrame({"n": [n]}) for n in range(3)])
view = numbers.toMemory()
def slow(frame, batch):
    if batch == 1 and hold:
        print("inside", flush=True)
        threading.Event().wait()
numbers.foreachBatch(slow)
ssc.processAllAvailable()
""",
    )
    notebook.shows("job", "inside")
    notebook.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in notebook.finish("job")
    assert notebook.value("ssc.status()['status']") == "idle"
    notebook.run("again", "hold.clear(); ssc.processAllAvailable()")
    assert notebook.value("view.toPandas()['n'].tolist()") == "[0, 1, 2]"


def test_a_failure_shows_the_users_line_escaped_and_without_the_password(notebook):
    notebook.run(
        "job",
        f"""
def parse(frame):
    raise ValueError({HOSTILE!r} + " postgresql://me:{PASSWORD}@db/shop")
ssc = StreamingContext(batchDuration="50ms")
view = ssc.rateStream(100).mapPandas(parse, "n int").toMemory()
ssc.start()
view
""",
    )
    eventually(lambda: notebook.text("job").count("raise ValueError") == 2)
    raised = notebook.run("wait", "ssc.awaitTermination()")
    assert "raise ValueError" in raised and "driver.py" not in raised
    assert "Cell In[" in notebook.text("job") and "ipykernel" not in notebook.text("job")
    markup = notebook.text("job", "text/html")
    assert "&lt;script&gt;" in markup and "<script>" not in markup
    assert PASSWORD not in markup + notebook.text("job") + raised


def test_a_plot_refuses_what_it_cannot_draw_and_takes_dollars_as_text(notebook):
    rows = "pd.DataFrame({'price': ['$5_ to $^'] * 600, 'n': range(600)})"
    notebook.run("job", f"ssc = StreamingContext(); view = ssc.tableStream([{rows}]).toMemory(); ssc.step();")
    assert "The columns are: price, n" in notebook.run("plot", "view.plot('cost', 'n')")
    assert "at most 500 rows" in notebook.run("plot", "view.plot('price', 'n', kind='bar')")
    assert "a plot of 2 rows" in notebook.run("plot", "view.plot('price', 'n', kind='bar', transform=lambda f: f[:2])")


FAILING = """
ssc = StreamingContext(batchDuration="50ms")
view = ssc.rateStream(100).mapPandas(lambda frame: frame[[{column!r}]], "value bigint").toMemory()
ssc.start()
"""


@pytest.mark.parametrize("with_id", [True, False])
def test_an_old_traceback_is_out_of_date_once_its_cell_is_fixed(notebook, with_id):
    notebook.run("job", FAILING.format(column="typo"), with_id)
    notebook.shows("job", "KeyError")
    for cell, code in {"table": "view", "plot": "view.plot(y='value')"}.items():
        shown = notebook.run(cell, code, with_id)
        assert "KeyError" in shown and "Out of date" not in shown
    notebook.run("job", FAILING.format(column="value"), with_id)
    assert all(notebook.text(cell).startswith("Out of date") for cell in ("table", "plot"))
    assert "Out of date" not in notebook.text("job") + notebook.run("table", "view", with_id)


def test_displays_are_out_of_date_while_the_cell_still_runs_and_do_not_keep_the_old_job(notebook):
    notebook.run(
        "job", JOB.format(options="") + "import gc, weakref, dstream.testing as t; old = weakref.ref(t.jobOf(ssc))"
    )
    notebook.run("table", "display(view)")
    notebook.send("job", JOB.format(options="") + "print('waiting', flush=True); ssc.awaitTermination()")
    notebook.shows("job", "waiting")
    notebook.shows("table", "Out of date")
    notebook.manager.interrupt_kernel()
    notebook.finish("job")
    eventually(lambda: notebook.value("(gc.collect(), old())[1]") == "None")


def test_a_display_says_when_its_checkpoint_is_taken_over_or_it_is_one_too_many(notebook):
    notebook.run("job", JOB.format(options=", checkpoint='taken'") + "ssc.stop(); display(view)")
    notebook.run("copy", JOB.format(options=", checkpoint='taken'"))
    assert "another context has gone on from this job's checkpoint" in notebook.text("job")
    assert notebook.run("many", "for _ in range(52): display(view)").count("only the newest 50 displays") == 2
