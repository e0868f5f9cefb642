"""Write mup.json. It needs the mup package, which the tests themselves do not."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import mup
import torch

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
from tasks import Mixed, fill_with_waves, mixed_data  # noqa: E402

BASE, WIDTH = 8, 32
CASES = [
    ("sgd", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}, mup.MuSGD),
    ("adam", {"lr": 0.01, "eps": 1e-14}, mup.MuAdam),
    ("adamw", {"lr": 0.01, "eps": 1e-14, "weight_decay": 0.5}, mup.MuAdamW),
]


def parametrized() -> Mixed:
    model, base = (Mixed(width, mup.MuReadout) for width in (WIDTH, BASE))
    return mup.set_base_shapes(model, base)


# mup multiplies the output layer's input by BASE / WIDTH. We keep that factor in the weights.
torch.manual_seed(0)
drawn = [parametrized().state_dict() for _ in range(200)]
sizes = {n: torch.stack([d[n] for d in drawn]).square().mean().sqrt().item() for n in drawn[0]}
sizes["head.weight"] *= BASE / WIDTH

cases, (x, y) = [], mixed_data()
for name, args, method in CASES:
    model = fill_with_waves(parametrized())
    model.head.weight.data *= WIDTH / BASE
    opt, losses = method(model.parameters(), **args), []
    for _ in range(10):
        opt.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        losses.append(loss.item())
    cases.append({"name": name, "args": args, "losses": losses})
found = {"mup": version("mup"), "base": BASE, "width": WIDTH, "sizes": sizes, "cases": cases}
(HERE / "mup.json").write_text(json.dumps(found) + "\n")
