"""The GPU's targets, against a plain loop with fused AdamW and its data on the card.

It runs from a bare checkout, and needs no Jupyter or plotting package. `--device=cpu --small` is a
rehearsal, whose figures mean nothing.
"""

import argparse
import importlib
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import header, in_turns, ratio, report
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
ox: Any = importlib.import_module("optexplore")


def plain_loop(task: Any, device: str, steps: int, lr: float = 1e-3) -> Callable[[], None]:
    model = task.make_model(0).to(device)
    opt = torch.optim.AdamW(model.parameters(), lr, fused=True)
    inputs, targets = (tensor.to(device) for tensor in task.train.tensors)

    def train() -> None:
        for rows in torch.randint(len(inputs), (steps, task.batch_size), device=device):
            opt.zero_grad()
            scores = model(inputs[rows]).movedim(1, -1).flatten(0, -2)
            F.cross_entropy(scores, targets[rows].flatten()).backward()
            opt.step()

    return train


def runs(task: Any, device: str, steps: int, rounds: int, target: float) -> None:
    run = ox.Run(task, ox.AdamW(), steps=10**6, device=device)
    rivals = {
        "run": lambda: run.advance(steps, progress=False),
        "loop": plain_loop(task, device, steps),
    }
    times = in_turns(rivals, rounds)
    print(", ".join(f"{k} {steps / statistics.median(v):,.1f} steps/s" for k, v in times.items()))
    report(f"{task.name}, Run's speed over the loop's", ratio(times["loop"], times["run"]), target)


def sweeps(device: str, steps: int, rounds: int) -> None:
    task, rates = ox.task("digits-mlp"), np.geomspace(1e-4, 0.1, 64)
    rivals = {
        "ours": lambda: ox.sweep(
            task, "adamw", {"lr": rates}, steps, device=device, progress=False
        ),
        "four": lambda: [plain_loop(task, device, steps, rate)() for rate in rates[::16].tolist()],
    }
    times = in_turns(rivals, rounds)
    report("64 trials, time over 4 plain ones", ratio(times["ours"], times["four"]), at_most=1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda")
parser.add_argument("--small", action="store_true")
given = parser.parse_args()
if given.device.startswith("cuda") and not torch.cuda.is_available():
    sys.exit("There is no CUDA card here. To rehearse, pass --device=cpu --small.")
size, few, many, rounds = ("tiny", 3, 10, 1) if given.small else ("large", 50, 500, 5)
header()
runs(ox.task("text-transformer", size=size), given.device, few, rounds, target=0.98)
for name in ("digits-mlp", "spirals"):
    runs(ox.task(name), given.device, many, rounds, target=3)
sweeps(given.device, many, rounds)
