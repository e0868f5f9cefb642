"""The dashboards and their workers, driven through their widgets with no browser."""

import os
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from browser.lab import wait_for
from helpers import one_weight, rates_used, refuses, settle, watched, weights
from tasks import X, Y
from torch import nn

import optexplore as ox
from optexplore.dashboards.widgets.parts import quietly
from optexplore.worker.session import Session


@pytest.mark.slow
def test_the_defaults_pass_95_percent_and_equal_the_copied_code(dashboard):
    live = dashboard(device="cpu")
    assert settle(live).status == "finished" and live.run.evaluate()["accuracy"] > 0.95
    live.timeline.value = 1900
    live.panel.controls["lr"].box.value = "0.03"
    live.start()
    settle(live)
    assert live.branches == ["AdamW", "AdamW lr=0.03, from step 1,900"]
    assert live.panel.config.lr == 0.03
    exec(live.worker.call(Session.script).result(), scope := {})
    assert torch.equal(weights(scope["run"].model), weights(live.model))
    live.reset()
    assert settle(live).step == 0 and live.panel.config.lr == 3e-3


def test_a_report_leaves_the_rewind_handle_where_the_user_has_it(dashboard):
    live = dashboard("spirals", steps=50)
    report = settle(live)
    live.view.curves.handlers["click"](30.2, 1.0)
    assert live.cursor == live.timeline.value == 30
    with quietly():  # as when a drag has arrived, and has not been acted on yet
        live.timeline.value = 10
    live.draw(report)
    assert live.timeline.value == 10


@pytest.mark.slow
def test_divergence_offers_a_way_back_and_optimizers_switch(dashboard):
    live = dashboard("spirals", ox.SGD(lr=0.1), steps=100)
    settle(live)
    live.set(lr=1e4)
    live.start()
    assert settle(live).status == "diverged" and "climbed from" in live.problem.note.value
    live.advice.button.click()
    assert (
        80 < settle(live).step < 100 and live.panel.config.lr == 0.1 and not live.problem.note.value
    )
    live.optimizer_menu.value = "lion"
    live.step()
    assert settle(live).side and live.run.config.name == "lion" and "beta2" in live.panel.controls


def test_errors_in_the_model_and_unsendable_tasks(dashboard):
    class Broken(nn.Linear):
        def forward(self, x):
            print("some noise on standard output")
            raise KeyError("<b>oops")

    live = dashboard(ox.Task(Broken(4, 2), (X, Y)))
    settle(live)
    assert "KeyError" in live.problem.note.value and "in forward" in live.problem.note.value
    assert "<b>" not in live.problem.note.value
    model = nn.Sequential(nn.Linear(4, 2))
    model[0].guard = threading.Lock()
    children = psutil.Process().children()
    with refuses(r"task\.model\.0\.guard cannot be sent"):
        dashboard(ox.Task(model, (X, Y)))
    assert psutil.Process().children() == children


@pytest.mark.slow
def test_a_worker_in_the_middle_of_a_step_dies_with_its_parent():
    code = """
import time, torch, optexplore as ox
hang = lambda model, batch: print("in", flush=True) or time.sleep(999)
task = ox.Task(torch.nn.Linear(1, 1), torch.zeros(2, 1), loss_fn=hang)
live = ox.LiveTraining(task, autosave=False)
while "in" not in live.worker.output:
    time.sleep(0.1)
print(live.worker.process.pid, flush=True)
time.sleep(999)
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, env=os.environ
    ) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 20)


def test_watching_a_plain_torch_optimizer_beside_its_scheduler():
    weight = one_weight()
    opt = torch.optim.SGD([weight], lr=1.0)
    scheduler, panel = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5), ox.watch(opt)
    opt.backward_step = lambda loss: (
        opt.zero_grad(),
        loss.backward(),
        opt.step(),
        panel.record(loss),
    )

    def between(step):
        scheduler.step()
        if step == 0:
            panel.set(lr=2)

    assert rates_used(opt, weight, 3, between) == [1, 2, 1]
    assert watched(panel).loss.tolist() == [0, -1, -3]
    assert rates_used(opt, weight, 1) == [0.5]  # what was in force stays
