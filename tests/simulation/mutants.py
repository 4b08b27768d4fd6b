"""The engine with one commit rule taken out. The simulation must catch every one, or its passing means little."""

import dataclasses
import itertools
import threading

from dstream import Unavailable
from dstream.checkpoint import writer
from dstream.checkpoint.log import EPOCHS, PRECOMMITS, entry
from dstream.checkpoint.writer import Writer
from dstream.core.storage import Storage
from dstream.core.task import FILES, Task, attempt_of
from dstream.driver.driver import Driver
from dstream.execution import engine, execution
from tests.simulation.world import Faults


def epoch_is_not_taken(patch):
    patch.setattr(Writer, "_take_epoch", lambda self, *_: max(self.log.numbers(EPOCHS), default=0))


def check_after_is_skipped(patch):
    patch.setattr(Writer, "check", lambda self: None)


def check_comes_before_the_write_instead(patch):
    def checking_first(create):
        def replacement(self, *arguments):
            self.check()
            self.check = lambda: None
            try:
                return create(self, *arguments)
            finally:
                del self.check

        return replacement

    patch.setattr(Writer, "create_plan", checking_first(Writer.create_plan))
    patch.setattr(Writer, "create_commit", checking_first(Writer.create_commit))


def recover_is_skipped_when_the_commit_exists(patch):
    create_commit = Writer.create_commit

    def as_if_created(self, commit, *arguments):
        try:
            return create_commit(self, commit, *arguments)
        except FileExistsError:
            return commit

    patch.setattr(Writer, "create_commit", as_if_created)


def retention_may_decrease(patch):
    oldest_after = Writer.oldest_after
    patch.setattr(Writer, "oldest_after", lambda self, previous, plan, retain: oldest_after(self, None, plan, retain))


def names_are_shared_by_executions_of_a_task(patch):
    run_task, unique_name, current = execution.run_task, Task.unique_name, threading.local()

    def run_noting_the_key(key, *arguments):
        current.place = "{}.{}.{}".format(*key[2:])
        try:
            return run_task(key, *arguments)
        finally:
            current.place = None

    def name(task, extension):
        return unique_name(task, extension).replace(task.token, getattr(current, "place", None) or task.token)

    patch.setattr("dstream.execution.stages.run_task", run_noting_the_key)
    patch.setattr(Task, "unique_name", name)


def clean_takes_newer_files_too(patch):
    clean = Writer.clean

    def replacement(self, commit):
        retained = [self._retained(batch) for batch in range(commit.oldest, commit.batch)] + [commit]
        needed = set().union(*(kept.files for kept in retained))
        merges = [merge for kept in retained for merge in kept.merges]
        names = (f"{FILES}/{name}" for name in self.storage.list(FILES))
        self.storage.delete(name for name in names if name not in needed and not any(m in name for m in merges))
        clean(self, commit)

    patch.setattr(Writer, "clean", replacement)


def clean_takes_a_pending_merge(patch):
    retained, clean = Writer._retained, Writer.clean
    patch.setattr(Writer, "_retained", lambda self, batch: dataclasses.replace(retained(self, batch), merges=[]))
    patch.setattr(Writer, "clean", lambda self, commit: clean(self, dataclasses.replace(commit, merges=[])))


def clean_takes_a_merge_of_a_retried_batch(patch):
    clean = Writer.clean_attempts
    patch.setattr(Writer, "clean_attempts", lambda self, c, plan: clean(self, dataclasses.replace(c, merges=[]), plan))


def precommit_is_not_written(patch):
    patch.setattr(Writer, "_precommit", lambda self, batch: self.check())


def precommit_is_not_followed_by_a_check(patch):
    patch.setattr(Writer, "_precommit", lambda self, n: self.storage.write(f"{entry(PRECOMMITS, n)}.{self.epoch}", b""))


def abort_takes_an_older_first_attempt(patch):
    patch.setattr(writer, "attempt_of", lambda name: attempt_of(name) and attempt_of(name)._replace(is_retry=True))


def abort_takes_what_the_plan_names(patch):
    patch.setattr(writer, "_text_of", lambda plan: "")


def abort_takes_a_failed_request_for_lost(patch):
    send = Writer._send

    def replacement(self, name, data):
        try:
            send(self, name, data)
        except Unavailable:
            self._unanswered, self._last_commit_sent = None, -1
            raise

    patch.setattr(Writer, "_send", replacement)


def publish_is_not_completed_before_the_next_plan(patch):
    publish = Driver._publish
    patch.setattr(Driver, "_publish", lambda self, c: c and c.epoch == self.writer.epoch and publish(self, c))


def publish_chooses_the_final_name(patch):
    publish, counter = Storage.publish, itertools.count()

    def replacement(self, moves):
        publish(self, [(staged, final.replace("part-", f"part-{next(counter)}-")) for staged, final in moves])

    patch.setattr(Storage, "publish", replacement)


def tokens_are_not_compared(patch):
    def merge(ledgers, into=None):
        merged = {} if into is None else into
        for ledger in ledgers:
            merged.update(ledger)
        return merged

    for module in (execution, engine):
        patch.setattr(module, "merge_ledgers", merge)


RARELY_NEEDED = {
    retention_may_decrease: Faults(crash=0.04, budget=12),
    clean_takes_a_merge_of_a_retried_batch: Faults(full=0.05, budget=30),
    precommit_is_not_written: Faults(duel=0.6, budget=12),
    precommit_is_not_followed_by_a_check: Faults(duel=0.6, budget=12),
    abort_takes_an_older_first_attempt: Faults(duel=0.25, budget=12),
    abort_takes_a_failed_request_for_lost: Faults(outage=0.04, duel=0.3, budget=12),
}
"""Faults that bring a mutant's rule into play sooner than a seed's own do."""

MUTANTS = {
    "Epoch": [epoch_is_not_taken],
    "Check after": [check_after_is_skipped, check_comes_before_the_write_instead],
    "Recover": [recover_is_skipped_when_the_commit_exists],
    "Retention": [retention_may_decrease],
    "Names": [names_are_shared_by_executions_of_a_task],
    "Clean": [clean_takes_newer_files_too, clean_takes_a_pending_merge, clean_takes_a_merge_of_a_retried_batch],
    "Pre-commit": [precommit_is_not_written, precommit_is_not_followed_by_a_check],
    "Abort": [
        abort_takes_an_older_first_attempt,
        abort_takes_what_the_plan_names,
        abort_takes_a_failed_request_for_lost,
    ],
    "Publish": [publish_is_not_completed_before_the_next_plan, publish_chooses_the_final_name],
    "Tokens": [tokens_are_not_compared],
}
