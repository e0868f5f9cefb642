"""A script's rate is what was asked for, whoever else sets it, and a pause changes nothing."""

import threading
import time

import pytest
import torch
from helpers import one_weight, refuses, wait_for
from torch.optim import lr_scheduler

import optexplore as ox
from optexplore.recorder.metering import Meter


def assign(rate):
    return lambda opt: lambda step: opt.param_groups[0].update(lr=rate(step + 1))


def scheduled(kind, *arguments, **options):
    def make(opt):
        scheduler = kind(opt, *arguments, **options)
        return lambda step: scheduler.step()

    return make


SCRIPTS = {
    "constant": lambda opt: lambda step: None,
    "assigned the same": assign(lambda step: 0.1),
    "warm-up by hand": assign(lambda step: 0.1 * (step + 1)),
    "multiplied by hand": lambda opt: (
        lambda _: opt.param_groups[0].update(lr=opt.param_groups[0]["lr"] / 2)
    ),
    "one cycle": scheduled(lr_scheduler.OneCycleLR, 0.05, 12, cycle_momentum=False),
    "exponential": scheduled(lr_scheduler.ExponentialLR, 0.5),
    "our schedule": None,
}


def moves(script, folder=None, requests=None, ours=False):
    """The rate of each step, read from how far a weight with gradient 1 moves."""
    weight, found = one_weight(), []
    if SCRIPTS[script] is None:
        opt, after = ox.SGD(lr=0.1, schedule=ox.Cosine(warmup=4)).build([weight], 12), None
    else:
        opt = ox.SGD(lr=0.1).build([weight]) if ours else torch.optim.SGD([weight], 0.1)
        after = SCRIPTS[script](opt)
    with ox.record(folder=folder, steer=True) as rec:
        for step in range(8):
            if step in (requests or {}):
                rec._out.steering.hear(requests[step])
            before = weight.item()
            opt.zero_grad(), weight.sum().backward(), opt.step()
            found.append(before - weight.item())
            if after:
                after(step)
    return found


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_new_rate_is_the_next_steps_and_a_fork_can_do_without_it(tmp_path, script, ours):
    own = moves(script, tmp_path / "own", ours=ours)
    steered = moves(script, tmp_path / "steered", {3: {"lr": 0.003}, 6: {"lr": 0.002}}, ours)
    first = [*own[:3], *(0.003 * rate / own[3] for rate in own[3:])]
    assert steered == pytest.approx([*first[:6], 0.002, 0.002 * own[7] / own[6]])
    run = ox.load_recording(tmp_path / "steered").replay()
    assert run.exact and run.fork(1).advance().history.lr.tolist() == pytest.approx(steered)
    for at, rates in ((1, own), (4, first)):
        assert run.fork(at, later_edits=False).advance().history.lr.tolist() == pytest.approx(rates)


@pytest.mark.parametrize("script", ["warm-up by hand", "our schedule"])
def test_a_rising_schedule_takes_no_rate_above_what_anyone_chose(tmp_path, script):
    own = moves(script, tmp_path / "own")
    steered = moves(script, tmp_path / "steered", {1: {"lr": (typed := 1.4 * own[1])}})
    assert steered[1:4] == pytest.approx([max(typed, rate) for rate in own[1:4]])
    assert ox.load_recording(tmp_path / "steered").replay().exact


@pytest.mark.parametrize("then", ["rebuilt", "another", "ended", "recording lost"])
def test_a_lowered_rate_does_not_come_back(tmp_path, then, recwarn):
    weight = one_weight()
    first = opt = torch.optim.SGD([weight], 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 100)

    def move():
        before = weight.item()
        opt.zero_grad(), weight.sum().backward(), opt.step(), scheduler.step()
        return before - weight.item()

    with ox.record(folder=tmp_path, steer=True) as rec:
        if then == "another":  # the sliders are for the one in use
            move()
            opt = torch.optim.SGD([weight, one_weight()], 0.1)
            [move() for _ in range(25)]
        rec._out.steering.hear({"lr": 0.001})
        assert move() == pytest.approx(0.001)
        if then == "rebuilt":
            opt = torch.optim.SGD([weight], 0.1)
        elif then == "recording lost":
            rec._stop(OSError("No space left on device"))
        elif then == "ended":
            rec.close()
        assert [move(), move()] == pytest.approx([0.001] * 2) and first


def test_what_would_break_a_sparse_step_is_refused(tmp_path):
    opt = torch.optim.SGD((table := torch.nn.Embedding(4, 2, sparse=True)).parameters(), 0.1)
    with ox.record(folder=tmp_path, steer=True) as rec:
        for request in ({"weight_decay": 0.1}, {"clip_norm": 1}):
            rec._out.steering.hear(request)
            opt.zero_grad(), table(torch.arange(2)).sum().backward(), opt.step()
    assert ox.load_recording(tmp_path).events.text.str.contains("sparse gradients").sum() == 2


def test_a_rate_that_is_set_after_an_interrupted_step_stands(tmp_path):
    meter = Meter(opt := torch.optim.SGD([one_weight()], lr=0.1), tmp_path)
    meter.set(lr=0.05)
    with pytest.raises(ZeroDivisionError):
        opt.step(lambda: 1 / 0)
    opt.param_groups[0]["lr"] = 1e-4
    opt.step()
    assert opt.param_groups[0]["lr"] == 1e-4
    meter.close()


def test_a_rate_that_the_schedule_has_passed_is_not_raised(tmp_path):
    steered = moves("exponential", tmp_path, {4: {"lr": 0.02, "was": 0.025}})
    assert steered == pytest.approx([0.1 / 2**step for step in range(8)])


def test_each_optimizer_and_group_can_be_steered_and_keeps_its_rate(tmp_path):
    a, b, c = weights = [one_weight() for _ in range(3)]
    first = torch.optim.SGD([{"params": [a], "lr": 0.001}, {"params": [b]}], 0.05)
    second = torch.optim.RMSprop([c], 0.1)
    requests = [
        {},
        {"lr": 0.01, "group": 0},
        {"lr": 0.3, "optimizer": 1},
        {"optimizer": 1, "momentum": 0.9},
    ]
    with ox.record(folder=tmp_path, steer=True) as rec:
        for request in requests:
            if request:
                rec._out.steering.hear(request)
            for opt in (first, second):
                opt.zero_grad(), sum(weights).sum().backward(), opt.step()
    past = ox.load_recording(tmp_path)
    assert (a.item(), b.item()) == pytest.approx((-0.031, -0.2))
    assert past.history.lr_2.tolist() == [0.1, 0.1, 0.3, 0.3] and past.replay().exact
    assert "only at its start" in past.events.text.iloc[-1]
    assert [group["lr"] for group in first.param_groups + second.param_groups] == [0.01, 0.05, 0.3]


def test_a_pause_holds_a_loop_by_hand_and_lapses(tmp_path, monkeypatch):
    monkeypatch.setattr("optexplore.recorder.steering.PAUSE_SECONDS", 0.7)
    weight, held_at = one_weight(), []
    with ox.record(folder=tmp_path, steer=True) as rec:
        steering, began = rec._out.steering, time.monotonic()
        threading.Thread(
            target=lambda: held_at.append(wait_for(lambda: steering.is_paused and step))
        ).start()
        for step in range(5):
            steering.hear({"pause": step == 3})
            weight.sum().backward()
            weight.data -= 0.1 * weight.grad
            weight.grad = None
    past = ox.load_recording(tmp_path)
    assert held_at == [3] and time.monotonic() - began - past.history.seconds.iloc[-1] > 0.6
    assert past.replay().exact


def test_a_change_in_the_middle_of_a_step_waits_for_its_end(tmp_path):
    weight = one_weight()
    meter = Meter(opt := torch.optim.SGD([weight], lr=1.0), tmp_path)

    def closure():
        meter.set(lr=0.5)
        with refuses("lr=-1"):
            meter.set(lr=-1)
        weight.grad = torch.full_like(weight, 3.0)
        return weight.item()

    for _ in range(3):
        opt.step(closure)
    meter.close()
    history = ox.load_recording(tmp_path).history
    assert history.lr.tolist() == [1, 0.5, 0.5] and history.loss.tolist() == [0, -3, -4.5]
    assert history.grad_norm.tolist() == pytest.approx([3, 3, 3])
