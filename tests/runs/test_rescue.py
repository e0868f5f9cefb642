"""A run with `rescue=True`, and the decisions on their own."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from recording.loops import bits
from torch import nn
from torch.nn import functional as F

import optexplore as ox
from optexplore.runs.rescue import Reading, Rescue

X = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :1] - X[:, 1:2] + 0.1 * X[:, 2:3].square()


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))


@pytest.mark.parametrize(
    ("config", "options"),
    [(ox.AdamW(lr=0.01), {}), (ox.Muon(), {"accumulate": 2}), (ox.Lion(), {"precision": "fp16"})],
)
def test_a_bad_step_is_as_if_it_had_been_skipped(config, options, capsys):
    x = X.clone()
    x[7] = math.nan
    task = ox.Task(net, (x, Y), criterion=F.mse_loss, batch_size=16)
    run = ox.Run(task, config, 20, rescue=True, **options).advance()
    bad = [step for step in range(20) if 7 in run.batch(step).indices]
    assert run.events.query("kind == 'rescue'").step.tolist() == bad != []
    assert run.status == "finished" and f"Step {bad[0]} makes" in capsys.readouterr().err
    told = ox.Run(task, config, 20, **options).set(skip=bad).advance()
    assert bits(run.model) == bits(told.model)
    assert run.fork(at=0, rescue=False).advance().diverged_at == bad[0]


def test_a_rescued_run_rewinds_saves_and_goes_on_exactly(tmp_path):
    task = ox.Task(lambda: nn.Linear(4, 1), (X, Y), criterion=F.mse_loss, batch_size=16)
    config = ox.SGD(lr=4.0, momentum=0.1, schedule=ox.Piecewise(points=[(0, 0.01), (120, 1.0)]))
    run = ox.Run(task, config, 150, rescue=True).advance(progress=False)
    events = run.events
    (cut,) = events.step[events.text.str.contains("rate is cut")]
    assert F.mse_loss(run.model(X), Y) < 0.1 and run.history.lr[cut + 1 :].max() < 0.5
    assert not F.mse_loss(ox.Run(task, config, 150).advance().model(X), Y) < 100

    before = run.fork(at=cut - 2)
    before.save(tmp_path / "run")
    for other in before, ox.Run.load(tmp_path / "run", task):
        assert bits(other.advance().model) == bits(run.model) and other.events.equals(events)
    assert set(run.fork(at=130).set(lr=0.7).advance(3).history.lr[130:]) == {0.7}


def test_a_run_that_cannot_be_saved_diverges_at_its_last_good_state():
    def loss_fn(model, batch):
        return F.mse_loss(model(batch[0]), batch[1]) * math.nan

    run = ox.Run(ox.Task(net, (X, Y), loss_fn=loss_fn), steps=100, rescue=True).advance()
    assert run.status == "diverged" and bits(run.model) == bits(run.fork(at=0).model)


def test_a_step_fn_is_refused():
    task = ox.Task(net, (X, Y), step_fn=lambda model, opt, batches: 0.0)
    with pytest.raises(ox.OptexploreError, match="step_fn"):
        ox.Run(task, rescue=True)


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([1e-6, 1.0, 1e6]), st.integers(60, 290))
def test_a_language_models_spike_alone_is_skipped_in_any_units(seed, unit, at):
    steps, rescue = np.arange(300), Rescue()
    losses = 2.5 + 8.3 * np.exp(-steps / 15) + np.random.default_rng(seed).normal(0, 0.08, 300)
    losses[at] = 6
    actions = [rescue.judge(n, Reading(unit * losses[n], unit), list) for n in range(300)]
    assert [n for n, action in enumerate(actions) if action.skips] == [at]
