"""What is said while a script runs. The comment on a faulty line is its cause."""

import linecache

import pytest
import torch
from recording.loops import bits, generators
from torch import nn
from torch.nn import functional as F

import optexplore as ox


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 1))
        self.floor, self.layers = 0.0, []

    def forward(self, x):
        print("A replay must not print this.")
        x = self.layers[0](x) if self.layers else x
        return super().forward(x) + (x.abs() - self.floor).sqrt().mean()  # nan-operation


def script(fault, steps=40, after_step=lambda step: None):
    torch.manual_seed(0)
    model, other = Net(), Net()
    model.layers += [nn.Linear(4, 4)] if fault == "list" else []
    given = {"head": model[0], "other model": other}.get(fault, model).parameters()
    opt = torch.optim.SGD(given, 0.05)  # not-in-optimizer
    schedule = torch.optim.lr_scheduler.LinearLR(opt, 1, 0, 15 if fault == "schedule" else steps)
    for step in range(steps):
        x = torch.randn(16, 4)
        y = x[:, 0] if fault in ("shape", "shape by hand", "pairs") else x[:, :1]
        model.floor = 1.0 if (fault, step) == ("root", 20) else 0.0
        if (fault, step) == ("data", 20):
            x[3] = torch.nan
        if (fault, step) == ("eval", 20):
            model.eval()  # wrong-mode
        if fault != "no zero_grad":
            model.zero_grad()
        if fault == "shape by hand":
            loss = (model(x) - y).square().mean()  # broadcast-loss
        elif fault == "pairs":
            loss = (model(x) - y).square().diagonal().mean()
        else:
            loss = nn.MSELoss()(model(x), y)  # broadcast-loss
        loss.backward()  # stale-gradients, no-update
        if fault == "order":
            opt.zero_grad()  # no-update
        if fault != "no step":
            opt.step()
            schedule.step()  # schedule-ends-early
        after_step(step)
    return model


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("fault", "cause", "by"),
    [
        ("no zero_grad", "stale-gradients", 2),
        ("no step", "no-update", 11),
        ("order", "no-update", 10),
        ("head", "not-in-optimizer", 10),
        ("list", "not-in-optimizer", 10),
        ("other model", "not-in-optimizer", 10),
        ("shape", "broadcast-loss", 1),
        ("shape by hand", "broadcast-loss", 1),
        ("eval", "wrong-mode", 23),
        ("schedule", "schedule-ends-early", 26),
        ("root", "nan-operation", 21),
        ("data", "bad-data", 21),
    ],
)
def test_a_fault_is_said_at_once_and_once(tmp_path, capsys, fault, cause, by):
    truth = bits(script(fault)), generators(), capsys.readouterr().out
    heard = []
    with ox.record(folder=tmp_path):
        model = script(fault, after_step=lambda step: heard.append(capsys.readouterr()))
    assert (bits(model), generators(), "".join(each.out for each in heard)) == truth
    ((step, said),) = [(n, each.err) for n, each in enumerate(heard) if "optexplore: " in each.err]
    past = ox.load_recording(tmp_path)
    (event,) = (each for each in past.raw_events if each["kind"] == "warning")
    assert step <= by and event["cause"] == cause and event["text"] in said
    assert past.events.text.tolist() == [event["text"]] == past.remarks
    line = linecache.getline(event["file"], event["line"])
    assert cause in line or (fault == "data" and "model(x)" in line)
    out, err = capsys.readouterr()
    assert not out and len(err.splitlines()) == 3 and f"warning of {cause}" in err


@pytest.mark.parametrize("habit", ["", "pairs"])
def test_a_sound_script_hears_only_how_it_went(tmp_path, capsys, habit):
    with ox.record(folder=tmp_path):
        script(habit)
    past, lines = ox.load_recording(tmp_path), capsys.readouterr().err.splitlines()
    assert past.events.empty and len(lines) == 3
    assert f"40 steps in {tmp_path}. The loss went from {past.history.loss[0]:.3g} to" in lines[1]
    assert lines[2].endswith(f"optexplore diagnose {tmp_path}")


def test_an_attack_before_the_first_update_is_no_fault(tmp_path):
    opt = torch.optim.SGD((model := nn.Linear(4, 1)).parameters())
    with ox.record(folder=tmp_path):
        for _ in range(2):
            x = torch.randn(8, 4)
            for _ in range(15):
                model.zero_grad()
                F.softplus(model(x.requires_grad_())).mean().backward()
                x = (x + 0.1 * x.grad.sign()).detach()
            opt.zero_grad()
            F.softplus(model(x)).mean().backward()
            opt.step()
    past = ox.load_recording(tmp_path)
    assert past.events.empty and "no-update" in ox.diagnose(past, replay=False).no_sign
