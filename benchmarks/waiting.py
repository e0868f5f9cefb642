"""How long one waits on distilgpt2 with LoRA, in the processor time of its own training steps.

The task is that of `examples/lora.py`, and the model is downloaded. Name some of `rate`, `looks`
and `comparison` to run only those. With `small`, a small untrained model takes its place.
"""

import runpy
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import transformers
from timing import header, report

import optexplore as ox
from optexplore.runs.trainer import Trainer
from optexplore.worker.branches import BranchTree, RunBranch
from optexplore.worker.explorer import ExplorerHost, LandscapeRequest, PlaneRequest
from optexplore.worker.panels import LandscapePanel, SharpnessPanel

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/lora.py"))
CONFIG, STEPS = ox.AdamW(lr=3e-3, clip_norm=1.0), 30
HOW = {"accumulate": EXAMPLE["ACCUMULATE"], "device": "cpu"}


def make_task() -> ox.Task:
    name = "distilbert/distilgpt2"
    if "small" in sys.argv:
        sizes = transformers.GPT2Config(vocab_size=128, n_embd=128, n_layer=4, n_head=4)
        base = transformers.GPT2LMHeadModel(sizes).eval()
        return EXAMPLE["make_task"](base, lambda text: list(text.encode("ascii", "replace")))
    base = transformers.AutoModelForCausalLM.from_pretrained(name)
    return EXAMPLE["make_task"](base, transformers.AutoTokenizer.from_pretrained(name).encode)


class Clock:
    """Adds up the time that is spent in one of `Trainer`'s methods, and counts the calls."""

    def __init__(self, method: str) -> None:
        self.seconds, self.calls, real = 0.0, 0, getattr(Trainer, method)

        def timed(*arguments: object) -> object:
            started, result = time.process_time(), real(*arguments)
            self.seconds, self.calls = self.seconds + time.process_time() - started, self.calls + 1
            return result

        self.running = mock.patch.object(Trainer, method, timed)


def trained(rate: float, seed: int) -> ox.Run:
    run = ox.Run(task, CONFIG.replace(lr=rate), STEPS, seed, eval_every=STEPS, **HOW)
    return run.advance(progress=False)


def in_steps(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return (time.process_time() - started) / step


def rate() -> None:
    found = []
    taken = in_steps(lambda: found.append(ox.lr_find(task, CONFIG, progress=False, **HOW)))
    report("finding a rate, steps", taken, at_most=60)
    start, rates = ox.Run(task, **HOW).evaluate()["loss"], [found[0].suggestion, 1e-3, 3.2e-3, 1e-2]
    ours, *swept = (start - trained(each, seed=3).evaluate()["loss"] for each in rates)
    print(f"{found[0]} The loss falls by {ours:.3f} there, and by {np.round(swept, 3)} in a sweep.")
    print(f"Share of the best fall: {ours / max(swept):.1%}")


def first_of(what: str, job: Iterator[object], shown: Callable[[], object]) -> None:
    report(f"{what}, steps", in_steps(lambda: next(job)), at_most=10)
    print(f"  {shown()}")


def looks() -> None:
    for directions in ("pca", "random", "hessian"):
        host, plane = (
            ExplorerHost(run, [run]),
            (directions, STEPS, "train", "loss", "kept", 2048, 0),
        )
        host.look(LandscapeRequest(PlaneRequest(*plane), 1.0, None, 49, False))
        first_of(f"explorer, {directions}", host.job, lambda host=host: host.report().landscape)
    for view, kind in (("landscape", LandscapePanel), ("sharpness", SharpnessPanel)):
        panel = kind(BranchTree([RunBranch(run)]))
        first_of(f"live {view}", panel.measure(), lambda p=panel, v=view: p.picture(v).caption)
        taken = in_steps(lambda panel=panel: list(panel.measure()))
        print(f"  After {taken:.0f} more: {panel.picture(view).caption}")


def comparison() -> None:
    training, validating = Clock("step"), Clock("evaluate")
    # The steps that only time the optimizers would flatter the ratio.
    untimed = mock.patch("optexplore.sweeps.compare.measure_costs", return_value=(step, 0))
    with training.running, validating.running, untimed:
        result = ox.compare(task, [CONFIG, ox.Lion()], 4, STEPS, 2, progress=False, **HOW)
    print(result)
    print(f"{training.calls} steps of a possible {12 * STEPS}, and {validating.calls} validations")
    report("validation over training", validating.seconds / training.seconds, at_most=0.2)


header()
warnings.simplefilter("ignore")
task, clock = make_task(), Clock("step")
ox.Run(task, CONFIG, **HOW).advance(1, progress=False)  # the first step has checks to make
with clock.running:
    run = trained(CONFIG.lr, seed=0)
step = clock.seconds / clock.calls
print(f"A step takes {step:.3g} s.")
parts = [part for part in (rate, looks, comparison) if part.__name__ in sys.argv]
for part in parts or (rate, looks, comparison):
    part()
