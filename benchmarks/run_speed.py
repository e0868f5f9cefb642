"""`ox.Run` against a plain loop with a DataLoader and torch's default AdamW.

Both use the same model, data and batch size. The run also does all its usual recording, validation
and snapshots, and the loop none of that.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable

import torch
from timing import header, in_turns, ratio, report
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import optexplore as ox


def plain_loop(task: ox.Task, device: str, steps: int) -> Callable[[], None]:
    model = task.make_model(0).to(device)
    opt = torch.optim.AdamW(model.parameters())
    loader = DataLoader(TensorDataset(*task.train.tensors), task.batch_size, shuffle=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def train() -> None:
        for inputs, targets in itertools.islice(batches, steps):
            opt.zero_grad()
            F.cross_entropy(model(inputs.to(device)), targets.to(device)).backward()
            opt.step()

    return train


def compare(name: str, device: str, steps: int, target: float) -> None:
    task = ox.task(name)
    run = ox.Run(task, ox.AdamW(), steps=10**6, device=device)
    rivals = {
        "run": lambda: run.advance(steps, progress=False),
        "loop": plain_loop(task, device, steps),
    }
    times = in_turns(rivals, rounds=11)
    print(", ".join(f"{k} {steps / statistics.median(v):,.0f} steps/s" for k, v in times.items()))
    report(f"{name}, Run's speed over the loop's", ratio(times["loop"], times["run"]), target)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
device = parser.parse_args().device
header()
compare("digits-mlp", device, steps=500, target=1.3)
compare("text-transformer", device, steps=100, target=0.95)
