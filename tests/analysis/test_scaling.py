import math
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import optexplore as ox
from optexplore.analysis.trends import Trend, optimum


def bowl(width, power=1.0):
    """Two directions, whose curvatures are 1 and 9 times width ** power."""
    x = torch.tensor([[1.0, 0], [0, 3]]) * width ** (power / 2)
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = 1 / x.diag()[None]
    data = x, torch.zeros(2, 1)
    return ox.Task(model, data, data, batch_size=2, criterion=nn.MSELoss())


def test_a_known_power_law_is_found_and_extended(tmp_path):
    sizes = {"task.width": [64, 4, 16]}
    study = ox.scaling(bowl, "sgd", sizes, steps=3, seeds=2, store=tmp_path)
    guess, fine = study.predict(512), np.geomspace(1e-5, 1e-3, 2000)
    best = fine[((1 - 512 * fine) ** 6 + (1 - 9 * 512 * fine) ** 6).argmin()]
    assert study.trend.exponent == pytest.approx(-1, abs=0.01)
    assert guess.low < best < guess.high < 5 * guess.low and 0.5 < guess.lr / best < 2
    assert guess.config == ox.SGD(lr=guess.lr) and f"{guess.lr:g}" in repr(guess)
    lines = [trace.name for trace in study.plot().data if trace.mode == "lines+markers"]
    assert lines == ["width 4", "width 16", "width 64"] and guess.plot().data[-1].x == (512,)
    far = study.predict(1e9)
    assert far.lr is far.low is far.config is None and "anything from" in far.reason


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ({"task.width": [4]}, "two sizes"),
        ({"task.width": [4, 16], "lr": [1e-4, 1e-3, 2e-3]}, "at width 16, the best .* edge"),
        ({"task.width": [4, 16], "lr": [1, 2, 4]}, "no rate clearly lowers"),
    ],
)
def test_it_declines_when_the_data_cannot_say(sizes, reason):
    guess = ox.scaling(bowl, "sgd", sizes, steps=3, seeds=2).predict(64)
    assert guess.lr is None and re.search(reason, guess.reason)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ({"task.width": [1, 2], "task.power": [1, 2]}, {}, "vary one thing"),
        ({"task.width": [1, 2], "momentum": [0, 0.9]}, {}, "vary one thing"),
        ([1, 2], {}, "vary one thing"),
        ({"task.width": ["tiny", "small"]}, {}, "should be a number"),
        ({"task.width": [1, 2]}, {"seeds": 1}, "at least 2"),
        ({"task.width": [1, 2]}, {"mup": True}, "no layer of this model widens"),
        ({"task.width": 1, "batch_size": [1, 2]}, {"mup": True}, "not for the batch size"),
        ({"task.width": 1, "batch_size": [1, 4]}, {}, "more than all the data"),
    ],
)
def test_bad_input(sizes, options, message):
    with pytest.raises(ox.OptexploreError, match=message):
        ox.scaling(bowl, "sgd", sizes, **options)


@pytest.mark.parametrize("noise", [0.02, 0.2])
def test_the_interval_holds_the_truth_as_often_as_it_claims(noise):
    rng, widths, held = np.random.default_rng(0), np.array([32.0, 64, 128]), []
    rates = 2.0 ** np.arange(-14, -2)
    for _ in range(150):
        level, slope, bend = rng.uniform(-8, -7), rng.uniform(-1, 0), rng.normal(0, 0.15)
        optima = []
        for octave in range(3):
            off = np.log2(rates)[:, None] - level - slope * octave
            losses = 0.3 * (np.exp2(off) - off * math.log(2)) + rng.normal(0, noise, (12, 3)) / 5
            optima.append(optimum(rates, losses, untrained=2))
        _, low, high = Trend(widths, optima).at(1024)
        held.append(low < 2 ** (level + 5 * slope + 3 * bend) < high)
    assert np.mean(held) > 0.93


def regression(batch_size=16, examples=4096, noise=1.0):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(examples, 8, generator=generator)
    y = x.mean(1, keepdim=True) + noise * torch.randn(examples, 1, generator=generator)
    model = nn.Linear(8, 1, bias=False)
    nn.init.zeros_(model.weight)
    return ox.Task(model, (x, y), (x[:64], y[:64]), batch_size, nn.MSELoss())


def exact_noise_scale(model, x, y):
    each = 2 * (model(x) - y).detach() * x
    return (each.var(0).sum() / each.mean(0).square().sum()).item()


def test_the_noise_scale_of_a_run_and_of_a_recording(tmp_path):
    task = regression(examples=2048)
    x, y = task.train.tensors
    order = y[:, 0].argsort()  # which must not make its batches differ more
    task = ox.Task(task.model, (x[order], y[order]), batch_size=16, criterion=nn.MSELoss())
    run = ox.Run(task, ox.SGD(lr=0.02), steps=20).advance()
    found = ox.noise_scale(run, points=2, batches=128)
    assert list(found.table.step) == [10, 20] and found.plot().data
    assert found.table.noise_scale[1] == pytest.approx(exact_noise_scale(run.model, x, y), rel=0.15)

    model = task.make_model(0)
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    with ox.record(folder=tmp_path):
        for inputs, targets in DataLoader(TensorDataset(x, y), 32, shuffle=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    recorded = ox.noise_scale(ox.load_recording(tmp_path), points=1)
    assert recorded.value == pytest.approx(exact_noise_scale(model, x, y), rel=0.3)


def test_steps_to_a_target_are_those_of_plain_runs_and_bend_where_theory_says():
    """At its best rate, a step on this problem keeps 1 - B / (B + 9) of the loss."""
    task, sizes = regression(examples=256, noise=0), {"batch_size": [2, 8, 32]}
    study = ox.scaling(task, "sgd", sizes, steps=40, seeds=2, target=1e-3)
    row = study.table.iloc[1]
    theory = [math.log(1e-3 / 0.125) / math.log(9 / (b + 9)) for b in sizes["batch_size"]]
    assert list(study.table.steps_to_target) == pytest.approx(theory, rel=0.3)
    assert row.examples_to_target == pytest.approx(8 * row.steps_to_target)
    assert study.noise_scale == pytest.approx(9, rel=0.3)
    assert study.batch_fit.low < study.critical_batch_size < study.batch_fit.high
    decaying = ox.scaling(task, ox.SGD(schedule="cosine"), {"batch_size": 8, "lr": 0.1}, steps=5)
    assert decaying.critical_batch_size is None and "does not decay" in repr(decaying)
