"""An error in making, sending or drawing a report is shown, and the worker goes on."""

import threading
from functools import partial

import pytest
from browser.lab import wait_for
from helpers import refuses, settle

import optexplore as ox
from optexplore.worker.handle import Worker
from optexplore.worker.server import Host
from optexplore.worker.session import Session


def test_an_error_in_drawing_leaves_the_training_running(dashboard):
    live = dashboard("spirals", steps=60, start=False, device="cpu")
    draw, live.view.draw = live.view.draw, lambda *_: 1 / 0
    live.start()
    assert settle(live).status == "finished"
    assert "ZeroDivisionError" in live.trouble.value and not live.problem.note.value
    live.view.draw = draw
    live.step()
    assert settle(live).step == 61 and not live.trouble.value


def test_an_error_in_the_tasks_own_picture_leaves_the_curves(dashboard):
    task = ox.task("spirals")
    task.picture = lambda model: {}["<no such key>"]
    live = dashboard(task, steps=60, device="cpu", view="predictions")
    assert settle(live).status == "finished" and len(live.report.traces[0]["y"]) == 60
    assert "KeyError" in live.view.caption.value and "<no" not in live.view.caption.value
    assert live.ask(Session.report).result().step == 60


def test_an_autosave_that_keeps_failing_is_reported_and_training_goes_on(dashboard, tmp_path):
    live = dashboard("spirals", steps=60, start=False, autosave=tmp_path, autosave_every=0)
    live.autosave.save = lambda runs: 1 / 0
    live.restart()
    live.start()
    assert (
        settle(live).status == "finished"
        and "Autosave failed. ZeroDivision" in live.problem.note.value
    )
    live.trouble.say("The work goes on")
    live.worker.process.kill()
    wait_for(lambda: "SIGKILL" in live.problem.note.value)
    assert not live.trouble.value


def test_the_arena_keeps_its_result_until_a_new_worker_reports():
    arena = ox.Arena("spirals", ["sgd", "adam"], trials=2, steps=10, seeds=2)
    try:
        wait_for(lambda: arena.report and arena.report.comparison and arena.result.done)
        configs = arena.result.configs
        arena.restart()
        assert arena.result.configs == configs
    finally:
        arena.close()


@pytest.fixture
def moody():
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    class Moody(Host):
        mood = "fine"

        def turn(self, mood):
            self.mood = mood

        def report(self):
            return {"fine": "fine", "unsendable": threading.Lock(), "unreadable": Unreadable()}[
                self.mood
            ]

        def next_job(self):
            if self.mood == "no job":
                self.mood = "fine"
                raise RuntimeError("no job")

    reports, troubles, deaths = [], [], []
    worker = Worker(reports.append, troubles.append, deaths.append)
    worker.open(partial(Moody))
    yield worker, Moody, reports, troubles
    assert not deaths and worker.process.poll() is None
    worker.close()


def test_no_trouble_with_a_report_ends_the_worker(moody):
    worker, host, reports, troubles = moody
    for mood, sign in {
        "raising": "KeyError",
        "unsendable": "cannot be sent",
        "unreadable": "not a number",
        "no job": "RuntimeError: no job",
    }.items():
        worker.call(host.turn, mood).result()
        wait_for(lambda sign=sign: sign in "".join(troubles))
    worker.call(host.turn, "unsendable")
    with refuses("cannot be sent"):
        worker.call(host.report).result()
    reports.clear()
    worker.call(host.turn, "fine")
    assert wait_for(lambda: reports)[0] == "fine"
