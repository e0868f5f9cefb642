"""SOAP, Prodigy and AdEMAMix, sums over the model, and the two options for any optimizer."""

import copy

import numpy as np
import pytest
import pytorch_optimizer
import torch
from helpers import DATA, loss_of, refuses, small_model, train, weights
from torch.optim import swa_utils

import optexplore as ox


def walked(make, shapes, steps=25):
    """Noisy descent on a bowl, where every first gradient has full rank or nearly."""
    torch.manual_seed(0)
    params = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    opt = make(params)
    for _ in range(steps):
        for param in params:
            param.grad = param.detach() + 0.3 * torch.randn_like(param)
        opt.step()
    return torch.cat([param.detach().flatten() for param in params]), opt


SHAPES = (4, 4), (3, 3, 2, 2), (5,), (2,)
CASES = [
    ("SOAP", {"lr": 0.05, "precondition_frequency": 3}, {}, SHAPES),
    (
        "SOAP",
        {"precondition_1d": True, "max_precondition_dim": 3, "shampoo_beta": 0.8},
        {},
        ((3, 9), (2,)),
    ),
    ("Prodigy", {"d0": 1e-3, "weight_decay": 0.1}, {}, SHAPES),
    (
        "Prodigy",
        {"d0": 1e-3, "growth_rate": 1.2, "d_coef": 2, "safeguard_warmup": True, "lr": 0.5},
        {},
        SHAPES,
    ),
    ("AdEMAMix", {"lr": 0.05, "weight_decay": 0.1}, {"weight_decouple": True}, SHAPES),
    ("AdEMAMix", {"lr": 0.05, "t_alpha_beta3": 15, "betas": (0.8, 0.9, 0.99)}, {}, SHAPES),
]


@pytest.mark.parametrize(("name", "options", "theirs", "shapes"), CASES, ids=str)
def test_equal_to_pytorch_optimizers(name, options, theirs, shapes):
    truth, other = walked(
        lambda p: getattr(pytorch_optimizer, name)(p, **options, **theirs), shapes
    )
    ours, opt = walked(ox.optimizer(name, **options).build, shapes)
    tolerance = 1e-9 if name == "AdEMAMix" else 2e-5  # theirs do a part in float32
    assert (ours - walked(ox.SGD(lr=0).build, shapes, 0)[0]).abs().max() > 0.02
    np.testing.assert_allclose(ours, truth, atol=tolerance)
    if name == "Prodigy":
        assert float(opt.effective_lr) == pytest.approx(
            other.param_groups[0]["d"] * opt.rates[0], rel=1e-4
        )


def test_the_effective_rate_is_recorded_and_drawn():
    ours, theirs = (
        ox.Run("spirals", c, 30, device="cpu").advance()
        for c in ("prodigy", pytorch_optimizer.Prodigy)
    )
    assert np.allclose(ours.history.effective_lr, theirs.history.effective_lr, rtol=1e-2)
    assert "Prodigy, effective" in [trace.name for trace in ours.plot().data]
    assert "effective_lr" not in ox.Run("spirals", "adam", 2).advance().history


class Normalised(ox.OptimizerConfig):
    cautious: float = 1.0  # a name that a class may have had before every config did

    def rule(xp, h, t, w, g):
        squares = yield (g * g).sum()
        return w - h.cautious * h.lr * g / xp.sqrt(squares), {}


def test_a_users_rule_gets_sums_over_all_groups():
    config = Normalised(lr=0.1, cautious=2, groups=[ox.Group("0")])
    model = small_model()
    before = weights(model)
    assert (train(model, config.build(model), 1) - before).norm() == pytest.approx(0.2)
    path = ox.race("rosenbrock", [config], steps=3).paths[0]
    assert np.allclose(np.linalg.norm(np.diff(path, axis=0), axis=1), 0.2)


@pytest.mark.parametrize(
    "kind", [ox.AdamW, lambda **o: ox.optimizer(torch.optim.AdamW, foreach=False, **o)]
)
def test_cautious_adamw_is_the_papers(kind):
    class ByHand:
        def __init__(self, params):
            self.params, self.t, self.m, self.v = params, 0, {}, {}

        def step(self):
            self.t += 1
            for p in self.params:
                m = self.m[p] = 0.9 * self.m.get(p, 0) + 0.1 * p.grad
                v = self.v[p] = 0.999 * self.v.get(p, 0) + 0.001 * p.grad**2
                mask = (m * p.grad > 0).double()
                u = m / (1 - 0.9**self.t) / ((v / (1 - 0.999**self.t)).sqrt() + 1e-8)
                p.data = p.data * (1 - 0.1 * 0.2) - 0.1 * u * mask / mask.mean().clamp(min=1e-3)

    ours = walked(kind(lr=0.1, weight_decay=0.2, cautious=True).build, SHAPES)[0]
    np.testing.assert_allclose(ours, walked(ByHand, SHAPES)[0], atol=1e-9)


def test_the_average_is_torchs_and_is_what_is_evaluated(tmp_path):
    model, config = small_model(), ox.SGD(lr=0.1, ema_decay=0.8)
    opt = config.build(model)
    truth = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    for step in range(6):
        opt.backward_step(loss_of(model, step))
        truth.update_parameters(model)
    trained = weights(model)
    resumed = config.build(twin := copy.deepcopy(model))
    resumed.load_state_dict(torch.load(DATA / "saved/optimizer-v3.pt", weights_only=True))
    with opt.averaged(), resumed.averaged():
        assert torch.allclose(weights(model), weights(truth.module))
        assert torch.allclose(weights(twin), weights(truth.module))
    assert torch.equal(weights(model), trained)

    run, plain = (
        ox.Run("spirals", c, 20, device="cpu").advance() for c in (config, ox.SGD(lr=0.1))
    )
    run.save(tmp_path / "run")
    assert run.history.loss.equals(plain.history.loss) and run.evaluate() != plain.evaluate()
    assert (
        ox.Run.load(tmp_path / "run").evaluate()
        == run.fork(at=7).advance().evaluate()
        == run.evaluate()
    )
    swept = ox.sweep("spirals", config, {"lr": [0.1, 0.2, 0.3]}, steps=20, device="cpu").table
    assert swept.valid_loss[swept.lr == 0.1].item() == pytest.approx(run.evaluate()["loss"])
    with refuses("ema_decay"):
        ox.SGD(ema_decay=1)
