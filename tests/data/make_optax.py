"""Write optax.json. It needs optax, which the tests themselves do not."""

import json
from pathlib import Path

import jax
import numpy as np
import optax

jax.config.update("jax_enable_x64", True)
HERE = Path(__file__).parent
problem = json.loads((HERE / "reference/optimizers.json").read_text())
CASES = [
    ("lamb", {"lr": 0.02}, optax.lamb(0.02)),
    (
        "lamb",
        {"lr": 0.1, "betas": [0.8, 0.9], "weight_decay": 0.1},
        optax.lamb(0.1, 0.8, 0.9, weight_decay=0.1),
    ),
    ("lion", {"lr": 0.01, "weight_decay": 0.3}, optax.lion(0.01, weight_decay=0.3)),
    ("adabelief", {"lr": 0.01}, optax.adabelief(0.01)),
    # optax stores a matrix the other way round, so it scales this 3x4 one by sqrt(4/3).
    (
        "muon",
        {"lr": 0.02, "weight_decay": 0, "nesterov": False},
        optax.contrib.muon(0.02 * 0.75**0.5, adam_learning_rate=0.02, nesterov=False, eps=1e-8),
    ),
]


def arrays(lists):
    return {name: np.array(values) for name, values in lists.items()}


cases = []
for name, args, method in CASES:
    weights = arrays(problem["init"])
    state = method.init(weights)
    for grads in problem["grads"]:
        updates, state = method.update(arrays(grads), state, weights)
        weights = optax.apply_updates(weights, updates)
    cases.append({"name": name, "args": args, "end": {k: v.tolist() for k, v in weights.items()}})
(HERE / "optax.json").write_text(json.dumps({"optax": optax.__version__, "cases": cases}) + "\n")
