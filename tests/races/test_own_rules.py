"""Rules of one's own, with all that `xp` has, and with what it lacks."""

import numpy as np
import pytest
import torch
from helpers import refuses

import optexplore as ox
from optexplore.races.compiled_rules import spec_of, step_for_page


class Squashed(ox.OptimizerConfig):
    def rule(xp, h, t, w, g, mean=0.0):
        mean = 0.5 * mean + g
        return w - h.lr * xp.clip(xp.tanh(mean) * xp.abs(g), -0.3, 0.5), {"mean": mean}


class Polar(ox.OptimizerConfig):
    """For matrices alone."""

    def rule(xp, h, t, w, g):
        u, s, vt = xp.svd(g)
        return w - h.lr * (u * xp.tanh(s)) @ vt, {}


class Whitened(ox.OptimizerConfig):
    def rule(xp, h, t, w, g, gram=0.0):
        rows = g.reshape(-1, g.shape[-1])
        gram = gram + rows.mT @ rows + 0.1 * xp.eye(g.shape[-1])
        basis = xp.eigenvectors(gram)
        return w - h.lr * g @ (basis / xp.sqrt(xp.eigenvalues(gram))) @ basis.mT, {"gram": gram}


def by_hand(cls, g, state):
    if cls is Squashed:
        state["mean"] = 0.5 * state.get("mean", 0) + g
        return (state["mean"].tanh() * g.abs()).clamp(-0.3, 0.5)
    rows = g.reshape(-1, g.shape[-1])
    if cls is Polar:
        u, s, vt = torch.linalg.svd(rows, full_matrices=False)
        return (u @ s.tanh().diag() @ vt).view_as(g)
    state["gram"] = state.get("gram", 0) + rows.T @ rows + 0.1 * torch.eye(len(rows.T)).to(g)
    values, basis = torch.linalg.eigh(state["gram"])
    return g @ basis @ values.rsqrt().diag() @ basis.T


@pytest.mark.parametrize("cls", [Squashed, Polar, Whitened])
def test_xp_in_races_training_and_sweeps(cls):
    config, land, state = cls(lr=0.05), ox.surface("rosenbrock"), {}
    path = [torch.tensor(land.start, dtype=torch.float64)]
    for _ in range(20):
        gradient = torch.tensor(land.gradient(*path[-1].tolist()))
        path.append(path[-1] - 0.05 * by_hand(cls, gradient, state))
    race = ox.race(land, [config], steps=20)
    np.testing.assert_allclose(race.paths[0], torch.stack(path), rtol=1e-7)
    assert step_for_page(spec_of(config, ())) and not race.notes

    params = [torch.nn.Parameter(torch.ones(3, 4, dtype=torch.float64)) for _ in range(2)]
    opt, expected, state = config.build(params), params[1].detach().clone(), {}
    for _ in range(3):
        params[0].grad, params[1].grad = torch.randn(2, 3, 4, dtype=torch.float64)
        opt.step()
        expected -= 0.05 * by_hand(cls, params[1].grad, state)
    torch.testing.assert_close(params[1].detach(), expected)

    if cls is not Polar:
        swept = ox.sweep("spirals", config, {"lr": [0.01, 0.02, 0.05]}, steps=3).table
        alone = ox.Run("spirals", config, steps=3).advance().evaluate()["loss"]
        assert (
            swept.valid_loss[2] == pytest.approx(alone, rel=1e-4) and swept.method[2] == "batched"
        )


def test_a_decomposition_does_not_hide_a_nan():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    Polar().build([weight]).backward_step((weight * torch.nan).sum())
    assert weight.isnan().all()


def config_of(step):
    class Own(ox.OptimizerConfig):
        def rule(xp, h, t, w, g):
            return w - h.lr * step(g), {}

    return Own(lr=0.01)


@pytest.mark.parametrize(
    ("step", "fix"),
    [
        (lambda g: torch.sign(g), r"torch.sign\(g\).*For sign, write xp.sign\(x\)"),
        (lambda g: g.clamp(-1, 1) / g.norm(), r"xp.clip\(x, low, high\).*xp.norm\(x\)"),
        (lambda g: torch.linalg.svd(g)[2][:1], r"xp.svd\(matrix\)"),
        (lambda g: g.erf(), "'erf'.*xp has sqrt"),
    ],
)
def test_a_torch_idiom_is_told_what_to_write(step, fix):
    with refuses(fix):
        ox.race("ravine", [config_of(step)])


def test_what_numpy_means_otherwise_races_as_it_trains():
    config, land = config_of(lambda g: g / g.std()), ox.surface("ravine")
    gradient = torch.tensor(land.gradient(*land.start))
    path = ox.race(land, [config], steps=1).paths[0]
    np.testing.assert_allclose(path[0] - path[1], 0.01 * gradient / gradient.std())


def test_a_race_says_what_it_leaves_out():
    own = config_of(lambda g: g if g.ndim < 2 else g / (g * g).sum())
    partial = [ox.Muon(), ox.SOAP(), own, ox.AdamW(groups=[ox.Group("*", optimizer=Polar())])]
    whole = [name for name in ox.optimizers() if name not in ("muon", "soap")]
    race = ox.race(
        "ravine",
        [*partial, ox.Muon(orthogonalize="all"), ox.SOAP(precondition_1d=True), *whole],
        steps=1,
    )
    assert [name.endswith(("fallback)", "groups)")) for name in race.names] == [True] * 4 + [
        False
    ] * (len(whole) + 2)
    assert "Own races only its fallback for vectors" in repr(race)
    assert "only AdamW itself races" in race._repr_html_()
