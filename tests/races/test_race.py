import numpy as np
import pytest
import torch
from helpers import BUILT_IN, refuses

import optexplore as ox


def torch_path(make, steps, start=(-1.5, 2.0)):
    point = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    opt, path = make([point]), [start]

    def closure():
        opt.zero_grad()
        loss = (1 - point[0]) ** 2 + 100 * (point[1] - point[0] ** 2) ** 2
        loss.backward()
        return loss

    for _ in range(steps):
        opt.step(closure)
        path.append(point.tolist())
    return np.array(path)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_race_equals_training_with_autograd(name):
    schedule = None if name == "rprop" else ox.Cosine(warmup=5)
    config = ox.optimizer(name, lr=1e-3, schedule=schedule, clip_norm=100, clip_value=90)
    (path,) = ox.race("rosenbrock", [config], (-1.5, 2.0), 60).paths
    assert path.shape == (61, 2) and path.dtype == np.float64
    atol = 1e-7 if name == "nadam" else 1e-9  # torch keeps NAdam's product in float32
    np.testing.assert_allclose(
        path, torch_path(lambda p: config.build(p, 60), 60), atol=atol, rtol=0
    )


def test_an_outside_class_races():
    (path,) = ox.race(
        "rosenbrock", [ox.optimizer(torch.optim.LBFGS, max_iter=2)], (-1.5, 2), 5
    ).paths
    np.testing.assert_allclose(path, torch_path(lambda p: torch.optim.LBFGS(p, max_iter=2), 5))


def test_divergence_is_nan_and_the_others_go_on():
    race = ox.race("rosenbrock", [ox.SGD(lr=1e300), ox.SGD(lr=0.1), "adam"], steps=50)
    assert list(race.table.status) == ["diverged", "diverged", "finished"]
    lost = race.diverged_at[1]
    assert np.isfinite(race.paths[1][:lost]).all() and np.isnan(race.paths[1][lost:]).all()
    assert race.plot().data[-1].name.endswith(" (diverged)")


def test_noise_is_seeded_and_shared():
    a, b, other = (
        ox.race("ravine", ["sgd", "sgd"], noise=1.0, seed=seed).paths for seed in (0, 0, 1)
    )
    assert (a[0] == a[1]).all() and (a[0] == b[0]).all() and (a[0] != other[0]).any()


@pytest.mark.parametrize(
    "bad",
    [
        {"steps": 10**7},
        {"steps": 0},
        {"start": (0, np.nan)},
        {"start": "a"},
        {"noise": -1},
        {"seed": 0.5},
    ],
)
def test_bad_arguments(bad):
    with refuses(next(iter(bad))):
        ox.race("rosenbrock", ["sgd"], **bad)
