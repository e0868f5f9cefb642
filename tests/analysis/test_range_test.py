import fastai.callback.schedule as fastai_rules
import numpy as np
import pytest
import torch
from tasks import X, Y
from torch import nn

import optexplore as ox
from optexplore.analysis import probe
from optexplore.analysis.range_test import fastai_suggestions


@pytest.mark.parametrize("config", [ox.AdamW(), ox.SGD(momentum=0.9)], ids=repr)
def test_the_suggestion_trains_nearly_as_well_as_a_sweeps_best(config):
    def accuracy(rate):
        return (
            ox.Run("digits-mlp", config.replace(lr=rate), 300, seed=5)
            .advance()
            .evaluate()["accuracy"]
        )

    found = ox.lr_find("digits-mlp", config)
    assert (
        found.range[0] < found.suggestion < found.range[1] and np.isnan(found.losses[:, -1]).all()
    )
    assert accuracy(found.suggestion) > max(map(accuracy, np.logspace(-3, 0, 7))) - 0.02
    assert {trace.name for trace in found.plot().data} >= {"valley", "steep", "minimum", "slide"}


def test_a_slow_model_gets_a_good_rate_for_the_work_of_60_steps(monkeypatch):
    monkeypatch.setitem(probe.SLOW_BYTES, "cpu", 0)
    task, passes = ox.task("digits-mlp"), []

    def count(layer, inputs, output):  # a backward pass costs two forward ones
        if isinstance(layer, nn.Sequential):
            passes.append(len(output) * (3 if output.requires_grad else 1))

    with nn.modules.module.register_module_forward_hook(count):
        found = ox.lr_find(task, "adamw", device="cpu")
    assert "short test" in repr(found) and 0 < sum(passes) <= 60 * 3 * task.batch_size
    rates = [found.suggestion, *np.logspace(-3, -1, 5)]
    falls = np.log(10) - ox.sweep(task, "adamw", {"lr": rates}, 150).table.valid_loss
    assert falls[0] > 0.97 * falls.max()


def test_a_trained_model_gets_no_suggestion_and_a_reason():
    noise = torch.randint(2, (len(X),), generator=torch.Generator().manual_seed(1))
    run = ox.Run(ox.Task(nn.Linear(4, 2), (X, noise)), ox.Adam(lr=0.05), 300).advance()
    found = ox.lr_find(run)
    assert (found.suggestion, found.range) == (None, None) and "trained already" in found.reason
    assert "no rate" in ox.lr_find("spirals", "rprop").reason


def test_groups_keep_their_ratio():
    task = ox.Task(nn.Sequential(nn.Linear(4, 2)), (X, Y))
    plain, tenfold = (
        ox.lr_find(task, config, seeds=1, steps=20, lowest=1e-3 * k, highest=k).losses
        for config, k in ((ox.SGD(), 1), (ox.SGD(groups=[ox.Group("0", lr_mult=10)]), 0.1))
    )
    np.testing.assert_allclose(plain, tenfold, rtol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_the_four_marks_are_fastais(seed):
    rates = np.geomspace(1e-6, 1, 80)
    losses = (
        2
        - np.exp(-((np.log10(rates) + 1.5) ** 2))
        + 0.004 * np.random.default_rng(seed).standard_normal(80)
    )
    for name, ours in fastai_suggestions(rates, losses).items():
        theirs, _ = getattr(fastai_rules, name)(torch.tensor(rates), torch.tensor(losses), 100)
        assert ours == pytest.approx(float(theirs)), name
