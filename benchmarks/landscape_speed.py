"""Landscapes against a plain loop, on the built-in tasks and on models that are not built in.

The loop gets the whole training set as one batch, and no gradients. Give names to time only those.
"""

import copy
import statistics
import sys

import numpy as np
import torch
from timing import header, in_turns, ratio, report
from torch import nn
from torch.nn import functional as F

import optexplore as ox


def mlp() -> nn.Module:
    hidden = nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 48), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(48, 10))


def convnet() -> nn.Module:
    first = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 6, 3), nn.GroupNorm(2, 6), nn.SiLU()
    return nn.Sequential(*first, nn.Conv2d(6, 12, 3), nn.ReLU(), nn.Flatten(), nn.Linear(192, 10))


class RowReader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(8, 24, batch_first=True), nn.Linear(24, 10)

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(digits.view(-1, 8, 8))[0][:, -1])


def trained(name: str, seed: int = 0) -> ox.Run:
    if name in OUTSIDE:
        digits = tuple(tensor[:1024] for tensor in ox.task("digits-mlp").train.tensors)
        task = ox.Task(OUTSIDE[name], digits, batch_size=64)
    else:
        task = ox.task(name)
    return ox.Run(task, ox.AdamW(lr=3e-3), 500, seed=seed, device="cpu").advance(progress=False)


@torch.no_grad()
def plain_loop(run: ox.Run, directions: tuple) -> np.ndarray:
    model, (inputs, targets) = copy.deepcopy(run.model).eval(), run.task.train.tensors
    centre = {name: param.clone() for name, param in model.named_parameters()}
    losses, ticks = np.empty((49, 49)), np.linspace(-1, 1, 49)
    for j, i in np.ndindex(49, 49):
        for name, param in model.named_parameters():
            param.copy_(
                centre[name] + ticks[i] * directions[0][name] + ticks[j] * directions[1][name]
            )
        losses[j, i] = F.cross_entropy(model(inputs), targets)
    return losses


def measure(name: str) -> None:
    run = trained(name)
    land = ox.landscape(run)
    rivals = {
        "ours": lambda: ox.landscape(run),
        "exact": lambda: ox.landscape(run, exact=True, progress=False),
        "loop": lambda: plain_loop(run, land.directions),
    }
    times, truth = in_turns(rivals, rounds=3), np.log(plain_loop(run, land.directions))
    print(f"{name}: {land}; ours takes {statistics.median(times['ours']):.2f} s")
    error = 100 * abs(np.log(land.loss) - truth).max() / np.ptp(truth)
    report("largest error, %", error, at_most=1)
    report("speed over the loop", ratio(times["loop"], times["ours"]), 10)
    report("exact=True, speed over the loop", ratio(times["loop"], times["exact"]), 1)


OUTSIDE = {"mlp": mlp, "convnet": convnet, "gru": RowReader}
if __name__ == "__main__":
    header()
    for each in sys.argv[1:] or ["digits-mlp", "digits-cnn", *OUTSIDE]:
        measure(each)
