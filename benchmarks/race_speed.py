"""Races and stability maps on Rosenbrock, against torch.optim with autograd, and against optax.

optax is optional: name a Python that has it, as in `race_speed.py /path/to/python`.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from timing import header, in_turns, ratio, report, seconds

import optexplore as ox

START, RATES, BETAS = (-1.5, 2.0), np.geomspace(1e-4, 1, 64), np.linspace(0, 0.99, 64)


def torch_path(config: ox.OptimizerConfig, steps: int) -> np.ndarray:
    """With torch's own class where there is one."""
    point, path = torch.tensor(START, dtype=torch.float64, requires_grad=True), [START]
    options = {name: value for name, value in config.hyperparameters().items() if name != "fused"}
    opt = config.torch_class([point], **options) if config.torch_class else config.build([point])
    for _ in range(steps):
        opt.zero_grad()
        ((1 - point[0]) ** 2 + 100 * (point[1] - point[0] ** 2) ** 2).backward()
        opt.step()
        path.append(point.tolist())
    return np.array(path)


header()
torch.set_default_dtype(torch.float64)  # or torch keeps NAdam's running product in float32
for name in ox.optimizers():
    config = ox.optimizer(name, lr=1e-4 if name == "sgd" else 1e-3)
    rivals = {
        "ours": lambda config=config: ox.race("rosenbrock", [config], START, 500).paths[0],
        "torch": lambda config=config: torch_path(config, 500),
    }
    times, gap = in_turns(rivals, rounds=7), abs(rivals["ours"]() - rivals["torch"]()).max()
    report(f"{name}, within {gap:.0e}, speed over torch", ratio(times["torch"], times["ours"]), 60)

for name, knob in (("sgd", "momentum"), ("adam", "beta1")):
    cells = [ox.optimizer(name).replace(lr=RATES[8 * i], **{knob: BETAS[8 * i]}) for i in range(8)]
    axes = ("lr", RATES), (knob, BETAS)
    rivals = {
        "ours": lambda name=name, axes=axes: ox.stability_map(
            "rosenbrock", name, *axes, START, 1000
        ),
        "torch": lambda cells=cells: [torch_path(cell, 1000) for cell in cells],
    }
    first, times = seconds(rivals["ours"]), in_turns(rivals, rounds=5)
    print(f"{name}: a map takes {first:.3f} s at first, then {np.median(times['ours']):.3f} s")
    report("speed over a torch loop", 4096 / 8 * ratio(times["torch"], times["ours"]), 2000)
    if sys.argv[1:]:
        script = Path(__file__).with_name("optax_map.py")
        output = subprocess.run([sys.argv[1], script, name], capture_output=True, check=True).stdout
        theirs_first, theirs_later = map(float, output.split())
        report("first call, time over optax's", first / theirs_first, at_most=1)
        print(f"later calls, time over optax's: {np.median(times['ours']) / theirs_later:.2g}")
