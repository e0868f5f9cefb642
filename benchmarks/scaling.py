"""How good `ox.scaling`'s rate is at 8 times the largest width that it tried.

The truth is a sweep of the large model on two seeds that the study did not use. It walks by octaves
until the best rate has two others on each side, and then tries the half octaves beside it. The
baseline reuses the best rate of the largest model in the study. Name a model, an optimizer or a
parametrization ("plain" or "mup") to run only those.
"""

import itertools
import math
import sys
import time

import numpy as np
import torch
from timing import header
from torch import nn

import optexplore as ox
from optexplore.problems.builtin_tasks import CharTransformer, mlp

STEPS, FRESH_SEEDS = 100, (10, 11)
SCHEDULE = ox.Cosine(warmup=10)
CONFIGS = {"adamw": ox.AdamW(schedule=SCHEDULE), "muon": ox.Muon(schedule=SCHEDULE)}

torch.manual_seed(0)
POINTS = torch.randn(7400, 16)
SCORES = mlp(16, 32, 10, activation=nn.Tanh)(3 * POINTS).detach()
CLASSES = (SCORES - SCORES.mean(0)).argmax(1)
DIGITS, TEXT = ox.task("digits-cnn"), ox.task("text-transformer")


def perceptron(width: int) -> ox.Task:
    """Two hidden layers learn the classes of a random network, and see no point twice."""
    data = (POINTS[:6400], CLASSES[:6400]), (POINTS[6400:], CLASSES[6400:])
    return ox.Task(lambda: mlp(16, width, width, 10), *data, batch_size=64)


def convolutional(width: int) -> ox.Task:
    def model() -> nn.Module:
        first, second = nn.Conv2d(1, width, 3, 2, 1), nn.Conv2d(width, width, 3, 2, 1)
        head = nn.Flatten(), nn.Linear(4 * width, 10)
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), *head)

    return ox.Task(model, DIGITS.train.tensors, DIGITS.valid.tensors, batch_size=32)


def transformer(width: int) -> ox.Task:
    """One block, which widens by adding heads of 6."""

    def model() -> nn.Module:
        return CharTransformer(100, 1, width, width // 6, 32)

    valid = tuple(each[:64] for each in TEXT.valid.tensors)
    return ox.Task(model, TEXT.train.tensors, valid, batch_size=8)


MODELS = {
    "mlp": (perceptron, [16, 32, 64]),
    "cnn": (convolutional, [6, 12, 24]),
    "transformer": (transformer, [6, 12, 24]),
}


def final_loss(task: ox.Task, config: ox.OptimizerConfig, lr: float) -> float:
    runs = [ox.Run(task, config.replace(lr=lr), STEPS, s, eval_every=STEPS) for s in FRESH_SEEDS]
    ended = [run.advance(progress=False) for run in runs]
    return np.mean([r.evaluate()["loss"] if r.status == "finished" else np.inf for r in ended])


def swept(task: ox.Task, config: ox.OptimizerConfig, start: float) -> dict[float, float]:
    """The loss by the rate's logarithm."""
    losses, best = {}, round(math.log2(start))
    for offsets in ((0, -1, 1, -2, 2), (-0.5, 0.5)):
        while left := [best + each for each in offsets if best + each not in losses]:
            losses[left[0]] = final_loss(task, config, 2 ** left[0])
            if 0 in offsets:
                best = min(losses, key=losses.get)
    return losses


def row(model: str, optimizer: str, kind: str) -> str:
    (make, widths), began = MODELS[model], time.process_time()
    sizes, mup = {"task.width": widths}, kind == "mup"
    study = ox.scaling(make, CONFIGS[optimizer], sizes, STEPS, mup=mup, progress=False)
    guess, small = study.predict(8 * widths[-1]), study.table.lr.iloc[-1]
    task, config = study.sizes.at(guess.size)
    studied = time.process_time()
    losses = swept(task, config, small)
    costs = studied - began, time.process_time() - studied
    began = time.process_time()
    ox.scaling(make, CONFIGS[optimizer], {"task.width": widths[-1:]}, STEPS, progress=False)
    costs = time.process_time() - began, *costs
    best = min(losses, key=losses.get)
    start = np.mean([ox.Run(task, seed=seed).evaluate()["loss"] for seed in FRESH_SEEDS])

    def judged(lr: float) -> str:
        loss = final_loss(task, config, lr)
        return f"{lr:.2g}, {loss:.3f}, {(start - loss) / (start - losses[best]):.1%}"

    cells = [model, optimizer, kind, f"{2**best:.2g}, {losses[best]:.3f}"]
    if guess.lr is None:
        cells += ["declined", guess.reason]
    else:
        holds = "holds" if guess.low <= 2**best <= guess.high else "misses"
        cells += [judged(guess.lr), f"{guess.low:.2g} to {guess.high:.2g}, {holds}"]
    return f"| {' | '.join([*cells, judged(small), ', '.join(f'{c:.0f}' for c in costs)])} |"


if __name__ == "__main__":
    header()
    print("| Case | Swept best | Predicted | Interval | Reused | Seconds: small, study, sweep |")
    for case in itertools.product(MODELS, CONFIGS, ("plain", "mup")):
        if set(sys.argv[1:]) <= set(case):
            print(row(*case), flush=True)
