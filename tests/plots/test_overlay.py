"""Runs side by side, and figures as files."""

import itertools
import sys
import time
from xml.etree import ElementTree

import numpy as np
import plotly.graph_objects as go
import pytest
import torch
from helpers import refuses
from recording.loops import X, Y, mlp
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import optexplore as ox
from optexplore.plots.export import drawn_again


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    """Steps of 48 and 16 examples in turn."""
    folder, model = tmp_path_factory.mktemp("past"), mlp()
    opt, loader = torch.optim.SGD(model.parameters(), 0.1), DataLoader(TensorDataset(X, Y), 48)
    with ox.record(folder=folder):
        for x, y in itertools.chain(loader, loader, loader):
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            opt.step()
    return ox.load_recording(folder)


def test_examples_are_those_that_the_loss_saw(past, tmp_path):
    sizes = []

    def loss_fn(model, batch):
        sizes.extend([len(batch[0])] if model.training else [])
        return F.cross_entropy(model(batch[0]), batch[1])

    task = ox.Task(mlp, (X, Y), (X, Y), 24, loss_fn=loss_fn)
    run = ox.Run(task, "sgd", 7, device="cpu", eval_every=100).advance(3)
    run.set(batch_size=10, drop=range(20)).advance(2).set(skip=[5]).advance()
    seen = np.cumsum([0, *sizes[:5], 0, sizes[5]]).tolist()
    run.save(tmp_path / "run")
    for each in (run, ox.Run.load(tmp_path / "run", task, device="cpu")):
        loss, valid, rate = ox.plot(each, "examples").data
        assert (list(rate.x), list(valid.x)) == (seen[:-1], seen[-1:])
        assert list(loss.x) == seen[:5] + seen[6:7] and valid.y[0] == run.evaluate()["loss"]
    for trace in ox.plot([past, past.replay()], "examples", "lr").data:
        assert list(trace.x) == [0, 48, 64, 112, 128, 176] and set(trace.y) == {0.1}


def test_seconds_are_those_of_the_steps_alone(past, monkeypatch):
    now = [0.0]

    def loss_fn(model, batch):
        now[0] += 2
        return F.cross_entropy(model(batch[0]), batch[1])

    (trace,) = ox.plot(past, "seconds", "lr").data
    assert np.allclose(np.diff(trace.x)[1:], np.diff(past.history.seconds)[:-1])
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    run = ox.Run(ox.Task(mlp, (X, Y), loss_fn=loss_fn), "sgd", 5, device="cpu").advance(2)
    now[0] += 100
    for trace in ox.plot([run.advance(), run.fork(at=3, lr=0.1).advance()], "seconds", "lr").data:
        assert list(trace.x) == [0, 2, 4, 6, 8]


def test_what_a_run_cannot_give_is_refused(past, tmp_path):
    run = ox.Run("spirals", steps=3, device="cpu").advance()
    run.save(tmp_path / "run")
    (tmp_path / "metrics.csv").write_text("step,loss\n0,2\n10,1\n20,0.5")
    log = ox.load_recording(tmp_path / "metrics.csv")
    assert list(ox.plot([run, log], y="loss").data[1].x) == [0, 10, 20]
    resumed = ox.Run.from_checkpoint("spirals", "sgd", run.model.state_dict(), step=3).advance(1)
    for arguments, message in (
        (([run, log], "examples"), "metrics.csv cannot be drawn against examples"),
        ((log, "seconds"), "no times"),
        ((ox.Run.load(tmp_path / "run"), "seconds"), "not timed"),
        ((past.replay(), "seconds"), "not timed"),
        ((resumed, "examples"), "before step 3"),
        (([run, past], "steps", "valid_loss"), "has no valid_loss"),
        ((run, "epochs"), "examples"),
        (([run, "run"],), "list of runs"),
    ):
        with refuses(message):
            ox.plot(*arguments)


def test_a_figure_is_saved_with_its_numbers_and_its_words(tmp_path, monkeypatch):
    run, name = ox.Run("spirals", steps=20, device="cpu").advance(), "_$a$ <b>&%{x}"
    figure = ox.plot({name: run.cooldown(at=10, steps=5).advance()})
    rates = drawn_again(figure).axes[2].lines[0].get_ydata()
    assert np.allclose(rates, [1e-3] * 10 + [*np.linspace(1e-3, 0, 5)])
    ox.save_figure(figure, tmp_path / "a.svg")
    assert {name, "Learning rate", "steps"} <= {
        *ElementTree.parse(tmp_path / "a.svg").getroot().itertext()
    }
    race = ox.race("rosenbrock", ["sgd"], steps=20)
    grid = ox.stability_map("rosenbrock", "sgd", ("lr", [1e-3, 1]), ("momentum", [0, 0.5]), steps=9)
    found = ox.sweep("spirals", "sgd", {"lr": [0.1, 1e9]}, 3, device="cpu")
    for each in (
        race.plot(),
        race.plot(surface=True),
        grid.plot(),
        found.plot(),
        run.inspect(1).plot(),
    ):
        ox.save_figure(each, tmp_path / "a.pdf")
        assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    for arguments, message in (
        ((run, "a.svg"), "Pass its .plot"),
        ((figure, "a.eps"), "should end in"),
        ((go.Figure(go.Pie(values=[1])), "b.svg"), "Only plotly"),
    ):
        with refuses(message):
            ox.save_figure(arguments[0], tmp_path / arguments[1])
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    with refuses("pip install matplotlib"):
        ox.save_figure(figure, tmp_path / "b.svg")
    assert not (tmp_path / "b.svg").exists()
