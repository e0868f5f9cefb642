"""A slow model gets rough results at once, which say so, and end as the library's."""

import numpy as np
import pytest
from torch import nn

import optexplore as ox
from optexplore.analysis import probe
from optexplore.worker.branches import BranchTree, RunBranch
from optexplore.worker.explorer import ExplorerHost, LandscapeRequest, PlaneRequest
from optexplore.worker.panels import LandscapePanel, SharpnessPanel


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setitem(probe.SLOW_BYTES, "cpu", 0)
    made = ox.Run("digits-mlp", ox.SGD(lr=0.3), 100, device="cpu").advance(10)
    made.timeline.snapshot()
    return made.advance(30)


def test_the_explorer_starts_rough_within_ten_steps_and_its_errors_hold(run):
    host, plane = (
        ExplorerHost(run, [run]),
        PlaneRequest("random", 40, "train", "loss", "kept", 512, 0),
    )
    host.look(LandscapeRequest(plane, 1.0, None, 17, False))
    host.measure_spectrum()
    passes = []

    def count(layer, inputs, output):
        if isinstance(layer, nn.Sequential):
            passes.append(len(output))

    with nn.modules.module.register_module_forward_hook(count):
        next(host.job)
    assert 0 < sum(passes) <= 10 * 3 * 64
    reports = [host.report()]
    while not reports[-1].finished:
        next(host.job, None)
        reports.append(host.report())
    truth = np.log(ox.landscape(run, size=17, samples=512, exact=True).loss)
    rough = [each.landscape for each in reports if each.landscape.samples < 512]
    assert [rough[0].evaluated, rough[-1].evaluated, rough[-1].samples] == [9, 49, 256]
    for land in rough:
        error = abs(np.log(land.loss) - truth).max() / np.ptp(truth)
        assert error / 3 < land.error < 3 * error and repr(land).startswith("Rough landscape")
    assert rough[0].explained is None and rough[0].plot().data
    assert repr(reports[1].sharpness).startswith("Rough sharpness")
    last = reports[-1].landscape
    assert not last.rough and np.array_equal(
        last.loss, ox.landscape(run, size=17, samples=512).loss
    )


def captions(panel, running):
    while panel.due(running):
        list(panel.measure())
        panel.not_before = 0
        yield panel.picture("").caption


def test_live_panels_stay_rough_while_training_and_finish_at_rest(run):
    tree = BranchTree([RunBranch(run)])
    landscape, sharpness = LandscapePanel(tree), SharpnessPanel(tree)
    for panel in (landscape, sharpness):
        (first,) = captions(panel, running=True)
        assert "Rough" in first and "64 examples" in first
    assert [len(trace["x"]) for trace in sharpness.picture("").traces] == [0, 1, 1]
    for panel in (landscape, sharpness):
        *rough, last = captions(panel, running=False)
        assert all("Rough" in each for each in rough) and "256 examples" in rough[-1]
        assert "Rough" not in last and "512 examples" in last
    whole, _ = sharpness.picture("").traces
    assert whole["y"] == pytest.approx(ox.sharpness(run, samples=512).values, rel=1e-3)
    assert landscape.map.plane.value(0, 0) == ox.landscape(run, size=3, samples=512).loss[1, 1]
