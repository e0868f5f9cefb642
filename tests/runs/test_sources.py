"""The seams: steps from another source, observers of the loop, and a meter with no widgets."""

import copy
import subprocess
import sys
from dataclasses import dataclass

import torch
from helpers import weights
from torch import nn
from torch.nn import functional as F

import optexplore as ox
from optexplore.runs.loop import Observer, train


@dataclass
class Kept:
    """Steps that were noted down from somebody's own loop."""

    steps: list
    limit = None

    def set_random_state(self, step):
        torch.set_rng_state(self.steps[step][0])

    def batches(self, step):
        return [self.steps[step][1]]

    def twin(self):
        return self

    def rest(self):
        pass


def test_a_run_of_kept_steps_repeats_a_hand_written_loop_and_forks_anywhere():
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
    unrelated = torch.zeros(2, 4), torch.zeros(2, dtype=torch.long)
    run = ox.Run(ox.Task(copy.deepcopy(model), unrelated), ox.SGD(lr=0.1), 12, device="cpu")
    opt, kept, losses, along = torch.optim.SGD(model.parameters(), 0.1), [], [], []
    for size in range(2, 14):
        x, y = torch.randn(size, 4), torch.randint(3, (size,))
        kept.append((torch.get_rng_state(), (x, y)))
        along.append(weights(model))
        opt.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        opt.step()
        losses.append(loss.item())
    run.timeline.trainer.source = Kept(kept)
    assert run.advance().history.loss.tolist() == losses
    assert torch.equal(weights(run.fork(at=7).model), along[7])
    assert torch.equal(weights(run.fork(at=3).advance().model), weights(model))


def test_observers_are_called_in_order_and_all_hear_the_step_that_stops_the_loop():
    heard = []

    def observer(name, stop_at=None):
        return Observer(
            after=lambda step, numbers: heard.append(f"{name} after {step}") or step == stop_at,
            before=lambda step: heard.append(f"{name} before {step}"),
        )

    trainer = ox.Run("spirals", device="cpu").timeline.trainer
    train(trainer, range(9), observer("a", stop_at=1), observer("b"))
    assert heard == [f"{n} {w} {s}" for s in (0, 1) for w in ("before", "after") for n in "ab"]
    assert trainer.opt.steps_taken == 2


def test_a_meter_loads_no_widgets():
    code = "import sys, optexplore.recorder.metering; sys.exit('ipywidgets' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0
