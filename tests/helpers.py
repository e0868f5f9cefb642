import builtins
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from browser.lab import wait_for
from torch import nn

import optexplore as ox
from optexplore.worker.session import Session

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
BUILT_IN = ox.optimizers()


def reference(name):
    return json.loads((DATA / name).read_text())


def refuses(pattern):
    return pytest.raises(ox.OptexploreError, match=pattern)


def run_alone(code):
    """The names that some code defines, if it imports only torch and Python's own library."""

    def only_torch(name, *arguments):
        assert name.partition(".")[0] in {"torch", *sys.stdlib_module_names}, name
        return __import__(name, *arguments)

    names = {"__name__": "alone", "__builtins__": vars(builtins) | {"__import__": only_torch}}
    exec(code, names)
    return names


def small_model(dtype=torch.float64):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 2)).to(dtype)


def loss_of(model, step=0):
    x = torch.randn(8, 3, generator=torch.Generator().manual_seed(step))
    return (model(x.to(next(model.parameters()))) - 1).square().mean()


def train(model, opt, steps, start=0):
    for step in range(start, start + steps):

        def closure(step=step):
            opt.zero_grad()
            loss = loss_of(model, step)
            loss.backward()
            return loss

        opt.step(closure)
    return weights(model)


def weights(model):
    return torch.cat([tensor.detach().flatten().double() for tensor in model.state_dict().values()])


def rates_used(opt, weight, steps, between=lambda step: None):
    """The rate of each step of plain SGD, read from how far a weight with gradient 1 moves."""
    used = []
    for step in range(steps):
        before = weight.item()
        opt.backward_step(weight.sum())
        used.append(before - weight.item())
        between(step)
    return used


def one_weight():
    return torch.zeros(1, dtype=torch.float64, requires_grad=True)


def settle(live):
    """Wait until the dashboard shows the worker paused."""
    wait_for(lambda: not live.worker.call(Session.report).result().running)
    live.worker.call(Session.play, False).result()
    latest = live.worker.call(Session.report).result()
    place = latest.selections, latest.step
    wait_for(lambda: live.report and (live.report.selections, live.report.step) == place)
    live.worker.call(Session.script).result()
    return latest


def watched(panel):
    """Close the panel of `ox.watch`, and give the history that it showed."""
    panel.close()
    return ox.load_recording(panel.folders[0]).history


def decoded(array):
    """An array as a plot sends it."""
    return np.frombuffer(array["f4"], "<f4").reshape(array["shape"])
