"""Landscapes against `loss-landscapes`; sharpness against PyHessian and curvlinops.

Install the rivals first: pip install --no-deps loss-landscapes pyhessian curvlinops-for-pytorch
backpack-for-pytorch einops einconv unfoldnd linear-operator jaxtyping wadler-lindig.
Everyone gets the whole training set as one batch.
"""

import copy
import warnings

import curvlinops
import loss_landscapes
import numpy as np
import pyhessian
import torch
from loss_landscapes.metrics import Loss
from scipy.sparse.linalg import eigsh
from timing import header, in_turns, ratio, report
from torch.nn import functional as F

import optexplore as ox


def landscapes(run: ox.Run) -> None:
    metric = Loss(F.cross_entropy, *run.task.train.tensors)

    @torch.no_grad()
    def theirs() -> None:
        loss_landscapes.random_plane(run.model, metric, 1, 49, "filter", deepcopy_model=True)

    times = in_turns({"ours": lambda: ox.landscape(run), "theirs": theirs}, rounds=3)
    speed = ratio(times["theirs"], times["ours"])
    report(f"{run.task.name}: a landscape's speed over loss-landscapes", speed, 10)


def curvature(run: ox.Run) -> None:
    model, batch = copy.deepcopy(run.model), run.task.train.tensors
    criterion = torch.nn.CrossEntropyLoss()

    def power(tolerance: float, seed: int) -> float:
        torch.manual_seed(seed)
        model.zero_grad()
        hessian = pyhessian.hessian(model, criterion, data=batch, cuda=False)
        return hessian.eigenvalues(500, tolerance)[0][0]

    def arnoldi(tolerance: float, seed: int) -> float:
        params = list(model.parameters())
        hessian = curvlinops.HessianLinearOperator(
            model, criterion, params, [batch], check_deterministic=False
        )
        start = np.random.default_rng(seed).standard_normal(hessian.shape[0])
        return eigsh(hessian.to_scipy(), 1, which="LA", tol=tolerance, v0=start)[0][0]

    truth, seeds = arnoldi(1e-7, 0), range(5)
    rivals = {"ours": lambda: [ox.sharpness(run, seed=seed).values[0] for seed in seeds]}
    report("largest error, %", 100 * abs(np.array(rivals["ours"]()) / truth - 1).max(), at_most=0.1)
    for name, solve in (("PyHessian", power), ("curvlinops", arnoldi)):
        # Each rival gets the loosest tolerance that reaches 0.1% from every start.
        tolerances = 10.0 ** -np.arange(1, 7.5, 0.5)
        enough = next(
            t for t in tolerances if all(abs(solve(t, s) / truth - 1) < 1e-3 for s in seeds)
        )
        rivals[name] = lambda solve=solve, enough=enough: [solve(enough, seed) for seed in seeds]
    times = in_turns(rivals, rounds=5)
    for name in list(rivals)[1:]:
        report(f"top eigenvalue, time over {name}'s", ratio(times["ours"], times[name]), at_most=1)


warnings.simplefilter("ignore")
header()
for task in ("digits-mlp", "digits-cnn"):
    trained = ox.Run(task, ox.AdamW(lr=3e-3), steps=500, device="cpu").advance(progress=False)
    landscapes(trained)
    curvature(trained)
