"""Sweeps against the same trials in a plain torch.optim loop, and how they scale.

The loop indexes tensors directly, with no DataLoader, and validates once at the end, as the sweep
does. Pass "builtin" to time every built-in task instead.
"""

import subprocess
import sys

import numpy as np
import torch
from timing import header, in_turns, ratio, report
from torch.nn import functional as F

import optexplore as ox

SCALING = """
import resource, time, numpy, optexplore as ox
ox.sweep("digits-mlp", "adamw", {{"lr": [1, 2, 3]}}, 2, device="cpu", progress=False)
rates, started = numpy.geomspace(1e-4, 0.1, {trials}), time.perf_counter()
ox.sweep("digits-mlp", "adamw", {{"lr": rates}}, 300, device="cpu", progress=False)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def plain_loop(task: ox.Task, rates: np.ndarray, steps: int) -> None:
    (inputs, targets), size = task.train.tensors, task.batch_size
    batches = torch.randint(len(inputs), (steps, size))
    for rate in rates.tolist():
        model = task.model()
        opt = torch.optim.AdamW(model.parameters(), rate)
        for batch in batches:
            opt.zero_grad()
            F.cross_entropy(model(inputs[batch]), targets[batch]).backward()
            opt.step()
        with torch.no_grad():
            for x, y in zip(*(part.split(512) for part in task.valid.tensors), strict=True):
                F.cross_entropy(model.eval()(x), y).item()


def compare(label: str, task: ox.Task, trials: int, steps: int, target: float) -> None:
    rates = np.geomspace(1e-4, 0.1, trials)
    rivals = {
        "ours": lambda: ox.sweep(task, "adamw", {"lr": rates}, steps, device="cpu", progress=False),
        "loop": lambda: plain_loop(task, rates, steps),
    }
    times = in_turns(rivals, rounds=3)
    report(f"{label}, speed over the loop", ratio(times["loop"], times["ours"]), target)


header()
if sys.argv[1:] == ["builtin"]:
    sizes = {"text-transformer": (4, 100), "fashion-resnet": (3, 30)}
    for name in ox.tasks():
        compare(name, ox.task(name), *sizes.get(name, (32, 100)), target=1)
else:
    for hidden, target in ((32, 10), (128, 4)):
        compare(
            f"64-{hidden}-10", ox.task("digits-mlp", hidden=hidden, batch_size=32), 64, 300, target
        )
    few, many = (
        np.array(
            subprocess.check_output([sys.executable, "-c", SCALING.format(trials=n)]).split(), float
        )
        for n in (64, 640)
    )
    report("640 trials over 64, time", many[0] / few[0], at_most=11)
    report("640 trials over 64, peak memory", many[1] / few[1], at_most=1.1)
