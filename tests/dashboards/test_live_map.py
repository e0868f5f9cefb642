"""The live landscape holds every path, never flips, and costs the same at any step."""

import numpy as np
import pytest

import optexplore as ox
from optexplore.analysis import planes
from optexplore.runs.timeline import Timeline
from optexplore.worker.training import TaskSession


@pytest.fixture
def session():
    made = TaskSession(
        ox.task("digits-mlp"), ox.AdamW(lr=3e-3), {"steps": 5000, "device": "cpu"}, None
    )
    made.look(None, 15, "auto")
    return made


def mapped(session):
    list(session.landscape.measure())
    return session.report().side


def on_screen(picture):
    """Each path as shares of the picture's width and height."""
    (left, right), (low, high) = (picture.layout[axis]["range"] for axis in ("xaxis", "yaxis"))
    return [
        np.stack([(p["x"] - left) / (right - left), (p["y"] - low) / (high - low)], 1)
        for p in picture.frame["paths"]
    ]


def test_the_present_point_is_on_the_map_which_never_flips_and_never_replays(session, monkeypatch):
    session.advance(30)
    mapped(session)
    monkeypatch.setattr(Timeline, "fork", None)
    for _ in range(20):
        session.advance(45)
        (between,) = on_screen(picture := session.report().side)
        steps = picture.frame["paths"][0]["step"]
        (now,) = on_screen(picture := mapped(session))
        assert between.min() > 0 and between.max() < 1 and now.min() > 0 and now.max() < 1
        again = np.stack(
            [np.interp(steps, picture.frame["paths"][0]["step"], axis) for axis in now.T], 1
        )
        assert abs(again - between).max() < (0.15 if session.run.step > 300 else 0.4)
        assert f"through step {session.run.step:,}" in picture.caption
    assert len(session.tree.branch.trail) <= planes.MOST_POINTS


def test_a_spike_and_a_fork_share_one_map_that_the_script_repeats(session):
    session.advance(150)
    session.set({"lr": 0.5})
    session.advance(100)
    session.fork(60, ox.SGD(lr=0.1))
    session.advance(100)
    picture = mapped(session)
    spiked, fork = on_screen(picture)
    assert [path["name"] for path in picture.frame["paths"]] == ["AdamW", "SGD"]
    assert np.ptp(spiked[picture.frame["paths"][0]["step"] <= 150], axis=0).max() > 0.15
    assert abs(spiked - fork[0]).sum(1).min() < 1e-4 and "compressed" in picture.caption

    session.select(0), session.rewind(33)
    picture = mapped(session)
    *_, walked, ahead = picture.frame["paths"]
    assert (walked["step"][-1], ahead["faint"]) == (
        33,
        True,
    ) and "through step 33 of" in picture.caption
    session.advance(0)
    exec(session.script(), scope := {})
    np.testing.assert_allclose(scope["land"].loss, session.landscape.map.land.loss, rtol=1e-3)
    here = ox.landscape(scope["run"].fork(33), size=3, samples=512).loss[1, 1]
    assert session.landscape.map.plane.value(0, 0) == pytest.approx(here)


def test_a_diverged_branch_is_mapped_up_to_its_spike(session):
    session.advance(80)
    session.fork(None, ox.SGD(lr=1e12))
    session.advance(200)
    picture = mapped(session)
    assert picture.frame["paths"][-1]["remark"] == "then diverged"
    assert np.isfinite(picture.traces[0]["z"]).all()


def test_a_slow_model_opens_on_its_curves():
    session = TaskSession(ox.task("text-transformer"), ox.AdamW(), {"device": "cpu"}, None)
    session.look(None, 15, "auto")
    assert session.report().side is None and not session.trail_room
