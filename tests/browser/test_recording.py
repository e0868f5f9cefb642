"""The training dashboard over scripts and cells."""

import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

import optexplore as ox
from browser.lab import COMMAND, browse, notebook, serve, wait_for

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
FAULTY = """
import itertools, torch
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
x = torch.randn(1000, 20)
y = (x[:, 0] > 0).long()
x[48] = torch.nan
model = torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for inputs, labels in itertools.chain(*[DataLoader(TensorDataset(x, y), batch_size=16)] * 4):
    opt.zero_grad()
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    opt.step()
"""
SETUP = """%load_ext optexplore
import itertools, os, time, torch
from torch import nn
from torch.nn.functional import cross_entropy, softplus
torch.manual_seed(0)
X = torch.randn(512, 8)
Y = (X[:, 0] * X[:, 1] > 0).long()
def net(outputs):
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, outputs))
def until_stopped():
    if "board" in globals() and board is not globals().get("last", board):
        last.close()
    globals()["last"] = board
    for rows in itertools.cycle(torch.arange(512).split(64)):
        time.sleep(0.02)
        if os.path.exists("stop"):
            return
        yield X[rows], Y[rows]
"""
PLAIN = """%%explore board
model = net(2)
opt = torch.optim.Adam(model.parameters(), 0.02)
scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.999)
for x, y in until_stopped():
    opt.zero_grad()
    cross_entropy(model(x), y).backward()
    opt.step()
    scheduler.step()
"""
GAN = """%%explore board
G, D = net(8), net(1)
d_opt, g_opt = torch.optim.Adam(D.parameters(), 0.001), torch.optim.Adam(G.parameters(), 0.002)
for real, _ in until_stopped():
    fake = G(torch.randn(64, 8))
    d_opt.zero_grad()
    (softplus(-D(real)).mean() + softplus(D(fake.detach())).mean()).backward()
    d_opt.step()
    g_opt.zero_grad()
    softplus(-D(fake)).mean().backward()
    g_opt.step()
"""
LIGHTNING = """%%explore board
import lightning
class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net(2)
    def training_step(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
lightning.Trainer(max_epochs=1, barebones=True).fit(Classifier(), until_stopped())
"""
CHECK = 'print("good:", cross_entropy(model(X), Y).item() < 0.5)'


def test_the_monitor_steers_a_script_and_cures_another(tmp_path):
    runs = tmp_path / "runs"
    script = subprocess.Popen([sys.executable, "-c", SCRIPT, runs / "first run"])
    (tmp_path / "faulty.py").write_text(FAULTY)
    subprocess.run([COMMAND[0], "record", "faulty.py"], cwd=tmp_path, check=True)
    try:
        with serve([COMMAND[0], "monitor", runs], tmp_path) as (_, url), browse(url) as lab:
            lab.click("first run")
            expect(lab.text("first run · running")).to_be_visible()
            lab.type("Learning rate", "2")
            expect(lab.text("The script took lr=2 at step")).to_be_visible()
            expect(
                lab.page.locator(".ox-plot").get_by_text("spike", exact=True).first
            ).to_be_visible()
            script.kill()

            lab.click("faulty-1")
            lab.press("Trust it")  # the server has another key
            lab.press("Diagnose")
            expect(lab.text("bad-data (")).to_be_visible()
            expect(lab.text("faulty.py:")).to_be_visible()
            expect(lab.plot().get_by_text("Example 48")).to_be_visible()
            lab.press("Save report")
            saved = lab.text("The report is saved as").inner_text().partition(" as ")[2]
            assert "bad-data" in Path(saved).read_text("utf-8")
            lab.page.get_by_role("button", name="Take the cure as a branch").dblclick()
            expect(lab.text("a branch · finished")).to_be_visible()
            expect(lab.page.locator(".ox-pick", has_text="without example 48")).to_have_count(1)
            assert not lab.errors and not lab.page.locator(".ox-notes .ox-problem:visible").count()
    finally:
        script.kill()
    assert ox.load_recording(runs / "first run").history.lr.iloc[-1] == 2


def test_the_magic_over_a_plain_loop_a_gan_and_lightning(tmp_path):
    def running():
        expect(lab.text("this run · running")).to_be_visible()
        expect(lab.text("on a plane through")).to_be_visible()

    def stop(state):
        (tmp_path / "stop").touch()
        expect(lab.text(f"this run · {state}")).to_be_visible()
        (tmp_path / "stop").unlink()

    def output(text):
        lab.run_cell(4)
        expect(lab.text(text)).to_be_visible()

    with notebook(tmp_path, SETUP, PLAIN, GAN, LIGHTNING, CHECK, height=2400) as lab:
        lab.run_cell(0), lab.run_cell(1)
        running()
        box = lab.control("Learning rate value").locator("input")
        box.fill("0.")
        shown = lab.step()
        wait_for(lambda: lab.step() > shown + 30)
        assert box.input_value() == "0."  # though the schedule has moved the rate
        lab.press("Pause")
        expect(lab.text("this run · paused")).to_be_visible()
        lab.type("Learning rate", "30")
        expect(lab.text(f"The script took lr=30 at step {lab.step():,}.")).to_be_visible()
        lab.press("Resume")
        expect(lab.plot(1).get_by_text("spike", exact=True)).to_be_visible()
        lab.command("notebook:interrupt-kernel")
        expect(lab.text("this run · interrupted")).to_be_visible()
        lab.slide("Rewind", 0.1)
        lab.press("Start")
        expect(lab.text("a branch · finished")).to_be_visible()
        lab.press("Load into my model")
        expect(lab.text("into model. The optimizer")).to_be_visible()
        output("good: True")
        lab.press("Undo")
        output("good: False")
        lab.run_cell(1)
        running()
        wait_for(lambda: {"this run", "last run"} <= {t["name"] for t in lab.drawn(index=1)})
        stop("finished")

        lab.run_cell(2)
        running()
        lab.choose("Applies to", "optimizer 2, Adam")
        expect(lab.control("Learning rate value").locator("input")).to_have_value("0.002")
        lab.type("Learning rate", "0.0005")
        expect(lab.text("optimizer 1: 0.001; optimizer 2: 0.0005")).to_be_visible()
        stop("finished")

        lab.run_cell(3)
        running()
        lab.type("Learning rate", "0.02")
        expect(lab.text("The script took lr=0.02")).to_be_visible()
        stop("finished")
        lab.choose("Optimizer", "lion")
        lab.press("Start")
        expect(lab.text("a branch · finished")).to_be_visible()
        assert not lab.errors and not lab.page.locator(".ox-notes .ox-problem:visible").count()
