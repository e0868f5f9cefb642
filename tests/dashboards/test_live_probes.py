"""Probes in a worker: beside live training, and in the landscape explorer."""

import numpy as np
import pytest
from browser.lab import wait_for
from helpers import settle
from tasks import awkward_task

import optexplore as ox
from optexplore.worker.panels import PANELS, Panel, Picture
from optexplore.worker.training import TaskSession


@pytest.mark.slow
def test_probes_never_change_the_training(dashboard):
    config = ox.SGD(lr=0.05, momentum=0.5)
    live = dashboard(awkward_task(), config, steps=600, device="cpu", pace=150, start=False)
    live.view.share.value = 0.8
    live.view.tabs.value = "landscape"
    live.start()
    wait_for(lambda: live.report and live.report.side and live.report.side.frame)
    live.view.tabs.value = "sharpness"
    wait_for(lambda: len(live.report.side.traces) == 2 and len(live.report.side.traces[1]["y"]) > 2)
    assert live.report.side.traces[1]["y"][0] == (2 + 2 * 0.5) / 0.05
    assert "full-batch" in live.view.caption.value
    live.find_rate()
    live.start()
    assert settle(live).status == "finished" and not live.problem.note.value
    assert live.run.history.equals(ox.Run(awkward_task(), config, **live.options).advance().history)


@pytest.mark.slow
def test_the_found_rate_is_applied_with_a_click(dashboard):
    live = dashboard("spirals", "adam", start=False, device="cpu")
    live.find_rate()
    wait_for(lambda: live.use_rate.description)
    live.use_rate.click()
    assert (
        settle(live).settings.rate
        == ox.lr_find("spirals", "adam").suggestion
        == live.panel.config.lr
    )


def test_a_new_panel_is_one_class_and_one_row(monkeypatch):
    class Slow(Panel):
        measured = None

        def due(self, running):
            return self.measured != self.tree.shown

        def measure(self):
            self.measured = self.tree.shown
            yield 1 / (self.measured - 2)

        def picture(self, view):
            return Picture([], {}, caption=f"{view} at {self.measured}")

    monkeypatch.setitem(PANELS, "slow", Slow)
    monkeypatch.setattr(ox.LiveTraining, "restart", lambda *_, **__: None)  # the session is here
    live = ox.LiveTraining("spirals", view="slow", start=False, autosave=False)
    session = TaskSession(live.task, ox.Adam(), {}, None)
    session.look(None, 15, live.view.tabs.value)
    for caption in ("slow at 1", "ZeroDivisionError", "slow at 3"):
        session.single_step()
        list(session.next_job())
        session.job = None
        live.draw(session.report())
        assert live.view.tabs.label == "Slow" and caption in live.view.caption.text
    live.close()


def finished(explorer, test=lambda report: True):
    def done():
        assert not explorer.failure.text
        report = explorer.report
        return report and not report.status.doing and report.landscape and test(report) and report

    return wait_for(done)


def test_the_explorers_code_finds_a_users_own_run_by_its_name(monkeypatch):
    run = ox.Run(awkward_task(), "adam", 8, device="cpu").advance(5)
    explorer = ox.LandscapeExplorer(run, size=3, samples=16, exact=True)
    explorer.worker.close()
    truth = ox.landscape(run, "pca", 3, samples=16, exact=True).paths
    run.advance()
    for variables in ({"Out": {3: explorer}}, {"mine": [run]}):
        monkeypatch.setattr("__main__." + next(iter(variables)), *variables.values(), raising=False)
        exec(explorer.code(), variables)
        assert variables["land"].paths.equals(truth)
    explorer.close()


@pytest.mark.slow
def test_the_explorer_shows_what_its_code_computes():
    source = ox.Run("spirals", ox.Adam(lr=0.01), 60, device="cpu").advance()
    explorer = ox.LandscapeExplorer(source, "random", size=9, samples=64)
    try:
        explorer.zoom([(0.1, 0.5), (-0.6, -0.2)])
        explorer.metric_menu.value, explorer.data_menu.value = "accuracy", "valid"
        scores = finished(explorer, lambda r: r.request.plane.data == "valid").landscape
        assert scores.x[0] == 0.1 and scores.maximize
        explorer.metric_menu.value, explorer.data_menu.value = "loss", "train"
        explorer.scrubber.value = 20
        shown = finished(
            explorer, lambda r: r.request.plane.step == 20 and r.landscape.x[0] == 0.1
        ).landscape
        exec(explorer.code(), scope := {})
        np.testing.assert_allclose(scope["land"].loss, shown.loss, rtol=1e-4)

        explorer.measure_spectrum()
        largest = finished(explorer, lambda report: report.spectrum).spectrum.largest
        assert largest == pytest.approx(
            ox.sharpness(source.fork(20), samples=64).values[0], rel=1e-3
        )

        explorer.panel.controls["exact"].input.value = True
        explorer.panel.controls["size"].box.value = "513"
        wait_for(lambda: explorer.report.landscape.loss.shape == (513, 513))
        explorer.cancel()
        assert finished(explorer).landscape.evaluated < 513**2

        explorer.worker.process.kill()
        wait_for(lambda: "SIGKILL" in explorer.failure.text)
        explorer.panel.controls["size"].box.value = "5"
        explorer.failure.button.click()
        assert not explorer.failure.text
        finished(explorer, lambda report: report.landscape.loss.shape == (5, 5))
    finally:
        explorer.close()
