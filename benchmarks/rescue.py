"""Does `rescue=True` save ruined trainings, and leave healthy ones alone?

    python benchmarks/rescue.py [tuned] [held_out] [--seed N]

A ruined training is saved if it ends within a tenth of its healthy twin's fall in loss. The
baselines clip the gradient's norm to 1, skip an update that is not finite, or do both.
"""

import argparse
import contextlib
import importlib
import io
import tempfile
import warnings
from collections import Counter
from functools import partial

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import optexplore as ox


def baseline(clips, skips):
    def before_step(opt, args, kwargs):
        params = [p for group in opt.param_groups for p in group["params"] if p.grad is not None]
        if skips and not all(param.grad.isfinite().all() for param in params):
            opt.zero_grad()
        elif clips:
            torch.nn.utils.clip_grad_norm_(params, 1.0)

    return register_optimizer_step_pre_hook(before_step)


@contextlib.contextmanager
def rescue():
    with tempfile.TemporaryDirectory() as folder, ox.record(folder=folder, rescue=True):
        yield


GUARDS = {
    "Nothing": contextlib.nullcontext,
    "Clipping": partial(baseline, True, False),
    "Skipping NaN": partial(baseline, False, True),
    "Both": partial(baseline, True, True),
    "Rescue": rescue,
}


def run(training, guard, seed):
    torch.manual_seed(seed)
    with contextlib.redirect_stderr(io.StringIO()), guard():
        return training()


def weights(trained):
    modules = trained if isinstance(trained, tuple | list) else [trained]
    return [tensor for module in modules for tensor in module.state_dict().values()]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("sets", nargs="*", default=["tuned", "held_out"])
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for cases in (importlib.import_module(f"rescues.{name}") for name in given.sets):
        saved, kept = Counter(), 0
        print(f"\n{cases.__name__}: the share of the twin's fall, under {', '.join(GUARDS)}")
        for name, training in cases.RUINED.items():
            first, last = run(partial(training, False), contextlib.nullcontext, given.seed)
            ends = (run(partial(training, True), each, given.seed)[1] for each in GUARDS.values())
            shares = [(first - end) / (first - last) for end in ends]
            saved.update(guard for guard, share in zip(GUARDS, shares, strict=True) if share >= 0.9)
            print(f"{name:50}", *(f"{share:9.3g}" for share in shares), flush=True)
        print(f"Saved, of {len(cases.RUINED)}:", {guard: saved[guard] for guard in GUARDS})
        for name, training in cases.HEALTHY.items():
            plain, ours = (run(training, g, given.seed) for g in (contextlib.nullcontext, rescue))
            if all(map(torch.equal, weights(plain), weights(ours))):
                kept += 1
            else:
                print(f"{name} was changed.", flush=True)
        print(f"Healthy trainings that keep every bit: {kept} of {len(cases.HEALTHY)}")


if __name__ == "__main__":
    main()
