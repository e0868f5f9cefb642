"""What an optimizer gets right without being told."""

import copy

import numpy as np
import pytest
import torch
from helpers import loss_of, small_model, train, weights
from torch import nn

import optexplore as ox


class Heedless(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        self.move(-1)

    def move(self, sign):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.data.add_(param.grad, alpha=sign * group["lr"])


class Closureless(Heedless):
    def step(self):
        self.move(-1)


class Extragradient(Heedless):
    """Like SAM, it wants a gradient to be there, and then a second one from the closure."""

    def step(self, closure):
        params = self.param_groups[0]["params"]
        before = [param.detach().clone() for param in params]
        self.move(-1)
        closure()
        for param, start in zip(params, before, strict=True):
            param.data.copy_(start)
        self.move(-1)


@pytest.mark.parametrize("cls", [Heedless, Closureless])
def test_an_outside_step_that_calls_no_closure_is_plain_descent(cls):
    theirs, sgd = ox.optimizer(cls, lr=0.01), ox.SGD(lr=0.01)
    np.testing.assert_allclose(*ox.race("ravine", [theirs, sgd], steps=20).paths)
    model, twin = small_model(), small_model()
    theirs.build(model).backward_step(lambda: loss_of(model))
    torch.testing.assert_close(weights(model), train(twin, sgd.build(twin), 1))
    expected = ox.Run("spirals", sgd, steps=5).advance().evaluate()["loss"]
    assert ox.Run("spirals", theirs, steps=5).advance().evaluate()["loss"] == pytest.approx(
        expected
    )
    swept = ox.sweep("spirals", theirs, {"lr": [0.01]}, steps=5)
    assert swept.table.valid_loss[0] == pytest.approx(expected)


def test_an_outside_step_gets_a_gradient_before_its_closure_only_if_it_needs_one():
    class Usual(Heedless):
        def step(self, closure=None):
            closure()
            self.move(-1)

    class Fussy(Heedless):
        def step(self, closure=None):
            assert self.param_groups[0]["params"][0].shape == (1,)
            closure()
            self.move(-1)

    cases = (Extragradient, 1 - 0.25 * 0.75, 2), (Usual, 0.75, 1), (Fussy, 0.75, 1)
    for cls, end, evaluations in cases:
        weight, calls = nn.Parameter(torch.ones(1)), []
        opt = ox.optimizer(cls, lr=0.25).build([weight])
        opt.backward_step(lambda w=weight, calls=calls: calls.append(1) or w.square().sum() / 2)
        assert (weight.item(), len(calls)) == (end, evaluations)


def test_prodigy_trains_layers_that_are_thawed_late():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2)
    )
    x = torch.randn(350, 32, 6)
    y, start = torch.sin(x @ torch.randn(6, 2) / 2), copy.deepcopy(model)
    opt, losses = ox.Prodigy().build(model), []
    model[:3].requires_grad_(False)
    for step in range(350):
        model[2].requires_grad_(step >= 100), model[0].requires_grad_(step >= 200)
        losses.append(opt.backward_step((model(x[step]) - y[step]).square().mean()).item())
    assert np.mean(losses[-20:]) < np.mean(losses[180:200]) / 3 and max(losses[100:]) < 1
    assert all((model[i].weight - start[i].weight).abs().max() > 0.1 for i in (0, 2))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "config", [ox.AdamW(ema_decay=0.5), ox.Adagrad(), ox.Lion(), ox.Muon()], ids=str
)
def test_state_follows_weights_that_are_assigned(config, device):
    model, fresh = small_model(), small_model().to(device)
    opt, resumed = config.build(model), config.build(fresh)
    train(model, opt, 3)
    resumed.load_state_dict(opt.state_dict())
    fresh.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert torch.equal(train(fresh, resumed, 3, 3), train(model, opt, 3, 3))
    with opt.averaged(), resumed.averaged():
        assert torch.equal(weights(fresh), weights(model))
    fresh[3] = nn.Linear(4, 2).double()  # a new layer is not the old one
    train(fresh, resumed, 1)
    assert [resumed.state[fresh[i].weight]["step"] for i in (0, 3)] == [7, 1]


class OwnLion(ox.OptimizerConfig):
    wd: float = 0.0

    def rule(xp, h, t, w, g, mean=0.0):
        step = xp.sign(0.9 * mean + 0.1 * g) + h.wd * w
        return w - h.lr * step, {"mean": 0.99 * mean + 0.01 * g}


@pytest.mark.parametrize(
    ("config", "decay"),
    [
        (OwnLion(), "wd"),
        (ox.Lion(), "weight_decay"),
        (ox.Muon(adamw_lr_mult=0.25), "weight_decay"),
        (ox.Adafactor(lr=1, beta1=0.9), "weight_decay"),
        (ox.optimizer(torch.optim.Adafactor), "weight_decay"),
    ],
    ids=str,
)
def test_caution_masks_the_update_and_not_the_decay(config, decay):
    """The update is what a step without decay takes, and the decay is the rest."""
    config, ends = config.replace(lr=0.01), []
    for options in {decay: 0}, {decay: 0.5}, {decay: 0.5, "cautious": True}:
        weight = nn.Parameter(torch.zeros(4, dtype=torch.float64))
        opt, start = config.replace(**options).build([weight]), weight.new_tensor([1, 2, 3, 4]) / 8
        for gradient in [9, 9, 9, 9], [1, -0.01, 1, -0.01]:
            weight.data, weight.grad = start.clone(), start.new_tensor(gradient)
            opt.step()
        ends.append(weight.detach())
    update, decayed = start - ends[0], ends[1] - ends[0]
    mask = (update * weight.grad > 0).double()
    expected = start + decayed - update * mask / mask.mean()
    torch.testing.assert_close(ends[2], expected, rtol=0, atol=1e-6)
