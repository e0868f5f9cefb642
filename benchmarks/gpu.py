"""The GPU's targets, against a plain loop with fused AdamW and its data on the card.

It runs from a bare checkout, and needs no Jupyter or plotting package. `--device=cpu --small` is a
rehearsal, whose figures mean nothing.
"""

import argparse
import contextlib
import importlib
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import header, in_turns, ratio, report, seconds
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


def recording(task: Any, device: str, steps: int, rounds: int, folder: str) -> None:
    """What a recorder costs in time and memory, once it has started."""
    train, times, peaks = plain_loop(task, device, steps), {}, {}
    for name in ("before", "recorded", "rescued", "after"):
        recorder = partial(ox.record, folder=folder, steer=True, rescue=name == "rescued")
        with contextlib.nullcontext() if name in ("before", "after") else recorder():
            train()
            if device != "cpu":
                torch.cuda.reset_peak_memory_stats()
            times[name] = statistics.median(seconds(train) for _ in range(rounds))
            peaks[name] = torch.cuda.max_memory_allocated() if device != "cpu" else 0
    plain = (times["before"] + times["after"]) / 2
    print(f"a plain step takes {1000 * plain / steps:.1f} ms")
    print(f"peak memory on the card: {peaks['after']:,} bytes, and recorded {peaks['recorded']:,}")
    report(f"{task.name}, recorded time over plain", times["recorded"] / plain, at_most=1.05)
    print(f"with the rescue, which waits at each update: {times['rescued'] / plain:.3g}")


def replaying(device: str, steps: int, folder: str) -> None:
    """How far the card's own scatter takes a replay from its script, and what that leaves."""
    with ox.record(folder=folder):
        plain_loop(ox.task("digits-cnn"), device, steps)()
    past = ox.load_recording(folder)
    for where in dict.fromkeys([device, "cpu"]):
        run = past.replay(device=where)
        print(f"on {where}: exact {run.exact}, tolerance {run.tolerance:g}. {run.doubt}")
    started, found = time.perf_counter(), ox.diagnose(past, seconds=steps / 15, progress=False)
    print(f"diagnosis: {found.verdict}", *(each.title for each in found.findings), *found.notes)
    report("its seconds", time.perf_counter() - started, at_most=30)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda")
parser.add_argument("--small", action="store_true")
given = parser.parse_args()
if given.device.startswith("cuda") and not torch.cuda.is_available():
    sys.exit("There is no CUDA card here. To rehearse, pass --device=cpu --small.")
size, few, many, rounds = ("tiny", 3, 10, 1) if given.small else ("large", 30, 500, 3)
header()
device, text, has_failed = given.device, ox.task("text-transformer", size=size), False
with tempfile.TemporaryDirectory() as home:
    for part in (
        partial(recording, text, device, few // 2, rounds, f"{home}/text"),
        partial(replaying, device, many * 3 // 5, f"{home}/digits"),
        partial(runs, text, device, few, rounds, target=0.98),
        partial(runs, ox.task("digits-mlp"), device, many, rounds, target=3),
        partial(runs, ox.task("spirals"), device, many, rounds, target=3),
        partial(sweeps, device, many, rounds),
    ):
        try:
            part()
        except Exception:
            has_failed = True
            traceback.print_exc()
sys.exit(has_failed)
