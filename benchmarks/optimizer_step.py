"""AdamW's `step()` on models of two million parameters, against torch's three settings."""

import statistics

import torch
from timing import header, in_turns, ratio, report
from torch import nn

import optexplore as ox


def compare(layers: int, width: int) -> None:
    # One model serves all, so that no rival is luckier with its memory.
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizers = {
        "ours": ox.AdamW().build(model),
        "ours, scheduled": ox.AdamW(schedule=ox.Cosine(warmup=10)).build(model, 100_000),
        "default": torch.optim.AdamW(model.parameters()),
        "foreach": torch.optim.AdamW(model.parameters(), foreach=True),
        "fused": torch.optim.AdamW(model.parameters(), fused=True),
    }
    rivals = {k: lambda opt=opt: [opt.step() for _ in range(20)] for k, opt in optimizers.items()}
    paired = torch.optim.AdamW(model.parameters(), fused=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(paired, 100_000)
    rivals["fused, scheduled"] = lambda: [(paired.step(), cosine.step()) for _ in range(20)]
    times = in_turns(rivals, rounds=30)
    typical = {name: statistics.median(taken) / 20 for name, taken in times.items()}
    print(f"{layers} layers of {width} x {width}:")
    print(", ".join(f"{name} {1000 * value:.2f} ms" for name, value in typical.items()))
    fastest = min(("default", "foreach", "fused"), key=typical.__getitem__)
    for ours, theirs, target in (
        ("ours", fastest, 1.05),
        ("ours", "default", 1 / 3),
        ("ours, scheduled", "fused, scheduled", 1.05),
    ):
        report(f"{ours} over {theirs}", ratio(times[ours], times[theirs]), at_most=target)


header()
for shape in ((2, 1024), (8, 512), (32, 256)):
    compare(*shape)
