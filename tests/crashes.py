"""Killing a process at each call that makes something durable."""

import itertools
import multiprocessing
import os
import shutil
import sqlite3

FORK = multiprocessing.get_context("fork")


def _die_at(step, action):
    calls = itertools.count()

    def tick():
        if next(calls) == step:
            os._exit(9)

    def connect(*args, real=sqlite3.connect, **options):
        db = real(*args, **options)
        db.set_trace_callback(lambda statement: statement == "COMMIT" and tick())
        return db

    sqlite3.connect, os.fsync = connect, lambda _: tick()
    action()
    os._exit(0)


def killed_at_each_sync(action):
    """Yield after each attempt of `action` on the folder run/ as it is now. The last attempt is not cut short."""
    shutil.copytree("run", "start")
    for step in itertools.count():
        shutil.rmtree("run")
        shutil.copytree("start", "run")
        child = FORK.Process(target=_die_at, args=(step, action))
        child.start()
        child.join()
        assert child.exitcode in (0, 9)
        yield
        if child.exitcode == 0:
            break
    assert step > 4
