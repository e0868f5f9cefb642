"""How often `ox.compare` names a winner between an optimizer and its twin.

The twin has every rate multiplied by a constant, so perfect tuning would make the two the same,
and any winner is false. With the argument `momentum`, that is searched beside the rate, as in the
arena. With `noisy`, the problems are short, noisy regressions.
With `clear`, it runs contests whose answer is known instead.
Add `alone` to train trials one at a time, as a large model's are, so that more are stopped early.
"""

import itertools
import sys
import warnings

import torch
from timing import header, report
from torch import nn

import optexplore as ox
from optexplore.sweeps.dispatch import WORTH_BATCHING

BUDGETS = (6, 8, 16)
MULTIPLIERS = (3, 0.3, 1.7, 12, 0.07)


def regression() -> ox.Task:
    random = torch.Generator().manual_seed(7)
    x = torch.randn(500, 6, generator=random)
    y = (
        (x[:, :1] * x[:, 1:2]).tanh()
        + x[:, 2:3].abs()
        + 0.1 * torch.randn(500, 1, generator=random)
    )
    return ox.Task(
        lambda: nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 1)),
        (x[:400], y[:400]),
        (x[400:], y[400:]),
        batch_size=32,
        criterion=nn.MSELoss(),
    )


def twins(search: list[str]) -> None:
    tasks = [regression(), *map(ox.task, ("digits-mlp", "spirals", "digits-cnn"))]
    cosine = ox.Cosine(warmup=0.1)
    configs = [ox.Adam(), ox.SGD(), ox.SGD(momentum=0.9), ox.RMSprop(), ox.AdamW(schedule=cosine)]
    wins, stopped = dict.fromkeys(BUDGETS, 0), []
    for trials, (row, task), (column, config) in itertools.product(
        BUDGETS, enumerate(tasks), enumerate(configs)
    ):
        twin = config.replace(groups=[ox.Group("*", lr_mult=MULTIPLIERS[(row + column) % 5])])
        result = ox.compare(
            task, {"it": config, "twin": twin}, trials, 150, search=search, progress=False
        )
        stopped += [r.outcome.status == "stopped" for e in result.entries for r in e.tuning]
        if result.winner:
            wins[trials] += 1
            print(f"{trials} trials, {task.name}, {twin!r}: {result.verdict}", flush=True)
    print(f"{sum(stopped)} of {len(stopped)} tuning trials were stopped.")
    each = len(tasks) * len(configs)
    print(", ".join(f"{count} of {each} at {trials} trials" for trials, count in wins.items()))
    report("false winners, %", 100 * sum(wins.values()) / (each * len(BUDGETS)), at_most=5)


def noisy_regression(seed: int) -> ox.Task:
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(1256, 20, generator=random)
    y = x @ torch.randn(20, 1, generator=random)
    y += (0.1, 0.5, 1.0)[seed % 3] * torch.randn(1256, 1, generator=random)
    return ox.Task(
        lambda: nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 1)),
        (x[:1000], y[:1000]),
        (x[1000:], y[1000:]),
        criterion=nn.MSELoss(),
    )


def noisy() -> None:
    wins = []
    for seed, multiplier in itertools.product(range(20), (3, 10)):
        twin = ox.Adam(groups=[ox.Group("*", lr_mult=multiplier)])
        result = ox.compare(noisy_regression(seed), ["adam", twin], 8, 100, progress=False)
        wins.append(result.winner is not None)
    print(f"{sum(wins)} of {len(wins)}")
    report("false winners, %", 100 * sum(wins) / len(wins), at_most=5)


def clear() -> None:
    for trials in BUDGETS:
        result = ox.compare("text-transformer", ["sgd", "muon"], trials, 200, 3, progress=False)
        print(f"{trials} trials: {result.verdict}", flush=True)
    for trials in BUDGETS:
        table = ox.compare(
            "digits-mlp", ["sgd", "adam"], trials, metric="accuracy", progress=False
        ).table
        print(f"{trials} trials: SGD reaches {table.valid_accuracy['SGD']:.1%} on digits-mlp")


header()
warnings.simplefilter("ignore")
if "alone" in sys.argv:
    sys.argv.remove("alone")
    WORTH_BATCHING["cpu"] = 0
if sys.argv[1:] == ["clear"]:
    clear()
elif sys.argv[1:] == ["noisy"]:
    noisy()
else:
    twins(["lr", *sys.argv[1:]])
