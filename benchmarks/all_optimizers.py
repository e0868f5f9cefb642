"""Every optimizer's `step()`, against the fastest other library's and against fused AdamW.

Install timm first: pip install --no-deps timm. Give optimizers' names to time only those. Every
rival gets the same weight decay, momentum and precision, has its extras (such as clipping) off,
and is tried in each of its settings: one tensor at a time, foreach and fused.
"""

import argparse
import importlib
import importlib.util
import inspect
import random
import statistics
import sys
import warnings
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

import pytorch_optimizer as po
import torch
from timing import header, in_turns, ratio

import optexplore as ox

Maker = Callable[..., torch.optim.Optimizer]
BF16 = "muon, bfloat16"
chance = random.Random(0)
MODELS = {
    "large": [shape for _ in range(4) for shape in ((724, 724), (724,))],
    "small": [  # 300 tensors, in about a hundred shapes
        shape
        for rows, columns in ([8 * chance.randint(2, 12) for _ in "rc"] for _ in range(150))
        for shape in ((rows, columns), (rows,))
    ],
}
HUGE = [(2048, 2048), (2048,)] * 3  # more than a cache holds
EXPERTS = [(64, 32), (64,), (32, 64), (32,)] * 64


def timm(module: str, name: str) -> Any:
    """One of timm's classes, without the package's own start, which needs torchvision."""
    for package in ("timm", "timm.optim"):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(
                importlib.util.find_spec(package)
            )
    return getattr(importlib.import_module(f"timm.optim.{module}"), name)


def others() -> dict[str, dict[str, Maker]]:
    return {
        "adadelta": {"p-o": po.AdaDelta},
        "adamax": {"p-o": po.AdaMax},
        "adamw": {"timm": timm("adamw", "AdamWLegacy")},
        "radam": {"timm": timm("radam", "RAdamLegacy"), "p-o": po.RAdam},
        "nadam": {"timm": timm("nadam", "NAdamLegacy")},
        "adabelief": {
            "timm": partial(timm("adabelief", "AdaBelief"), rectify=False),
            "p-o": po.AdaBelief,
        },
        "adan": {"timm": timm("adan", "Adan"), "p-o": po.Adan},
        "lion": {"timm": timm("lion", "Lion"), "p-o": po.Lion},
        "novograd": {"timm": timm("nvnovograd", "NvNovoGrad"), "p-o": po.NovoGrad},
        "lamb": {
            "timm": partial(timm("lamb", "Lamb"), max_grad_norm=None),
            "p-o": partial(po.Lamb, max_grad_norm=0.0),
        },
        "adafactor": {
            "torch": torch.optim.Adafactor,
            "timm": timm("adafactor", "Adafactor"),
            "p-o": partial(po.AdaFactor, betas=(None, 0.999)),
        },
        "muon": {"timm": timm("muon", "Muon")},
        "schedule_free_adamw": {"p-o": po.ScheduleFreeAdamW},
        "soap": {"p-o": po.SOAP},
        "prodigy": {"p-o": po.Prodigy},
        "ademamix": {"p-o": partial(po.AdEMAMix, weight_decouple=True)},
    }


def rivals_of(config: ox.OptimizerConfig) -> Iterator[tuple[str, Maker]]:
    own = {"torch": type(config).torch_class} if type(config).torch_class else {}
    options = {k: v for k, v in config.changed().items() if k in ("weight_decay", "momentum")}
    for library, maker in (own | others().get(config.name, {})).items():
        known = inspect.signature(maker).parameters
        plain = {"foreach": False} if "foreach" in known else {}
        yield library, partial(maker, **options, **plain)
        for setting in {"foreach", "fused"} & known.keys():
            yield f"{library} {setting}", partial(maker, **options, **{setting: True})


def stepper(maker: Maker, shapes: list[tuple[int, ...]], device: str, repeats: int) -> Any:
    params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    grads = [torch.randn_like(param) for param in params]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()
    opt = maker(params)
    getattr(opt, "train", bool)()
    for _ in range(8):
        opt.step()
        torch._foreach_copy_([param.grad for param in params], grads)  # some write over them
    return lambda: [opt.step() for _ in range(repeats)]


def config_of(name: str) -> ox.OptimizerConfig:
    config = ox.optimizer("muon" if name == BF16 else name)
    usual = {"weight_decay": 0.01, "ns_dtype": "bfloat16" if name == BF16 else "weights"}
    usual |= {"momentum": 0.9} if name == "sgd" else {}
    return config.replace(**{k: v for k, v in usual.items() if k in config.knobs})


def row(name: str, shapes: list[tuple[int, ...]], device: str, compiling: bool) -> str:
    config = config_of(name)
    if config.name == "muon":  # timm has no option for its precision
        iteration = timm("muon", "zeropower_via_newtonschulz")
        in_dtype = partial(iteration, dtype=torch.bfloat16 if name == BF16 else torch.float32)
        sys.modules["timm.optim.muon"].zeropower_via_newtonschulz = in_dtype
    ours = {"ours": config.build}
    ours |= {"compiled": partial(config.build, compile=True)} if compiling else {}
    rivals = dict(rivals_of(config))
    makers = ours | rivals | {"fused": partial(torch.optim.AdamW, fused=True)}
    slow = config.name in ("muon", "soap") and device == "cpu"
    repeats = config.get("precondition_frequency") if name == "soap" else 1 if slow else 5
    repeats = 1 if shapes is HUGE else repeats
    steppers = {k: stepper(m, shapes, device, repeats) for k, m in makers.items()}
    times = in_turns(steppers, rounds=3 if slow else 15)
    best = min(rivals, key=lambda rival: statistics.median(times[rival]))
    against = [f"{ratio(times[k], times[best]):.2f}" for k in ours]
    over_fused = ratio(times[list(ours)[-1]], times["fused"])
    return " | ".join([f"{against[0]} ({best})", *against[1:], f"{over_fused:.1f}"])


def mixture(name: str, device: str, used: Callable[[], Container[int]]) -> Callable[[], object]:
    """Five steps of 64 experts, of which only those that `used()` gives get a gradient."""
    params = [torch.randn(shape, device=device, requires_grad=True) for shape in EXPERTS]
    grads, opt = [torch.randn_like(param) for param in params], config_of(name).build(params)

    def step() -> None:
        experts = used()
        for index, param in enumerate(params):
            param.grad = grads[index] if index // 4 in experts else None
        opt.step()

    for _ in range(20):
        step()
    return lambda: [step() for _ in range(5)]


def changing(name: str, device: str) -> str:
    choices = {
        "changing": lambda: set(chance.sample(range(64), 32)),
        "half": lambda: range(32),
        "all": lambda: range(64),
    }
    times = in_turns({k: mixture(name, device, used) for k, used in choices.items()}, rounds=15)
    return " | ".join(f"{ratio(times['changing'], times[k]):.2f}" for k in ("half", "all"))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=[*ox.optimizers(), BF16])
parser.add_argument("--device", default="cpu")
parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--huge", action="store_true", help="time tensors that no cache holds")
parser.add_argument("--experts", action="store_true", help="time gradients that come and go")
arguments = parser.parse_args()
warnings.simplefilter("ignore")
header()
if arguments.experts:
    print("With a new half of the experts in each step: time over that with the same half always")
    print("(target: under 1.5) | over that with all of them")
    for name in arguments.names:
        print(f"| `{name}` | {changing(name, arguments.device)} |", flush=True)
    sys.exit()
models = {"huge": HUGE} if arguments.huge else MODELS
print(f"For {' and '.join(models)} tensors: time over the fastest rival's (target: at most 1)")
print("| the same with compile=True, unless that is off | the last of those over fused AdamW's")
print("(target when compiled: at most 2, for an elementwise rule)")
for name in arguments.names:
    cells = " | ".join(
        row(name, each, arguments.device, arguments.compile) for each in models.values()
    )
    print(f"| `{name}` | {cells} |", flush=True)
