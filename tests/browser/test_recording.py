"""`optexplore monitor` beside a running script, and a diagnosis in live training."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import optexplore as ox
from browser.lab import COMMAND, browse, notebook, serve

pytestmark = pytest.mark.browser
SCRIPT = """
import itertools, sys, time, torch, optexplore as ox
task = ox.task("digits-mlp")
model, (x, y) = task.make_model(0), task.train.tensors
opt = torch.optim.AdamW(model.parameters(), 0.003)
rec = ox.record(model, opt, sys.argv[1], steer=True)
for rows in itertools.cycle(torch.randperm(len(x)).split(64)):
    inputs, labels = next(rec.batches([(x[rows], y[rows])]))
    opt.zero_grad()
    (loss := torch.nn.functional.cross_entropy(model(inputs), labels)).backward()
    rec.log(loss=loss)
    opt.step()
    time.sleep(0.03)
"""
SPOILT = """
import optexplore as ox
task = ox.task("digits-cnn")
x, y = task.train.tensors
x[700] *= 3000
ox.LiveTraining(ox.Task(task.model, (x, y)), ox.SGD(lr=0.05, momentum=0.9), steps=150, pace=None)
"""


def test_the_monitor_steers_a_script_and_sees_it_spike(tmp_path):
    folder = tmp_path / "first run"
    script = subprocess.Popen([sys.executable, "-c", SCRIPT, folder])
    try:
        with serve([COMMAND[0], "monitor", folder], tmp_path) as (_, url), browse(url) as lab:
            expect(lab.text("first run · recording")).to_be_visible()
            lab.type("Learning rate", "2")
            expect(lab.text("The script took lr=2 at step")).to_be_visible()
            expect(lab.plot().get_by_text("spike", exact=True)).to_be_visible()
            lab.press("Diagnose")
            expect(lab.text("lr-too-high (unconfirmed)")).to_be_visible()
            assert not lab.errors
    finally:
        script.kill()
    assert ox.load_recording(folder).history.lr.iloc[-1] == 2


def test_a_diagnosis_shows_the_example_and_offers_the_cure(tmp_path):
    with notebook(tmp_path, SPOILT) as lab:
        lab.run_cell(0)
        lab.page.locator(".ox-state", has_text=re.compile("finished|diverged")).wait_for()
        lab.press("Diagnose")
        expect(lab.text("bad-data (confirmed by experiment)")).to_be_visible()
        expect(lab.plot().get_by_text("Example 700")).to_be_visible()
        lab.press("Take the cure as a branch")
        expect(lab.text("SGD without example 700")).to_be_visible()
        assert not lab.errors
