"""How close training at `ox.lr_find`'s suggestion comes to the best of a real sweep.

Each rate trains for 300 steps at a constant rate, and is judged by its validation loss. The sweep
is half-decade steps from 0.0001 to 3, or 0.001 to 0.1 for fashion-resnet.
Both sides use seeds that the range test did not. The last column is for the short test, which
slow models get.
"""

import sys

import numpy as np
from timing import header

import optexplore as ox

CONFIGS = {"AdamW": ox.AdamW(), "SGD, momentum 0.9": ox.SGD(momentum=0.9), "Lion": ox.Lion()}


def final_loss(task: ox.Task, config: ox.OptimizerConfig, seeds: range) -> float:
    runs = [ox.Run(task, config, 300, s, eval_every=300).advance(progress=False) for s in seeds]
    return np.mean([r.evaluate()["loss"] if r.status == "finished" else np.inf for r in runs])


header()
# fashion-resnet takes a quarter of an hour on a CPU, so it is run only when named.
print(
    "| Task | Optimizer | Suggested | Its loss | Best swept | Its loss |",
    "Share of the best fall | Short test |",
)
for name in sys.argv[1:] or ["digits-mlp", "digits-cnn", "spirals", "text-transformer"]:
    task = ox.task(name)
    seeds = range(3, 4 if name in ("text-transformer", "fashion-resnet") else 6)
    rates = np.logspace(-4, 0.5, 10)[slice(2, 7) if name == "fashion-resnet" else slice(None)]
    start = np.mean([ox.Run(task, seed=seed).evaluate()["loss"] for seed in seeds])
    for label, config in list(CONFIGS.items())[: 1 if name == "fashion-resnet" else None]:
        rate = ox.lr_find(task, config).suggestion
        ours = final_loss(task, config.replace(lr=rate), seeds)
        swept = {r: final_loss(task, config.replace(lr=r), seeds) for r in rates}
        best = min(swept, key=swept.get)
        share = (start - ours) / (start - swept[best])
        short = ox.lr_find(task, config, short=True).suggestion
        quick = (start - final_loss(task, config.replace(lr=short), seeds)) / (start - swept[best])
        cells = (rate, ours, best, swept[best])
        print(
            f"| `{name}` | {label} | {' | '.join(f'{c:.3g}' for c in cells)} |",
            f"{share:.1%} | {quick:.1%} |",
            flush=True,
        )
