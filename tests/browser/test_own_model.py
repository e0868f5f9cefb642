"""An engineer's day: their own model in their own notebook."""

import re

import pytest
from playwright.sync_api import expect

from browser.lab import COMMAND, browse, notebook, serve, wait_for, workers, write_notebook

pytestmark = pytest.mark.browser

DEFINE = """
import time, torch, optexplore as ox
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
    def forward(self, x):
        return self.layers(x)

x = torch.randn(600, 8, generator=torch.Generator().manual_seed(0))
y = (x[:, 0] * x[:, 1] > 0).long()
task = ox.Task(Net, (x[:500], y[:500]), (x[500:], y[500:]))
"""
SHOW = "live = ox.LiveTraining(task, ox.AdamW(lr=0.01), steps=3000, device='cpu')\nlive"
BUSY = "while True: time.sleep(0.01)"
TAKE_AWAY = """
blank = 'raise NotImplementedError("Return your ox.Task here.")'
exec(live.code_box.code.replace(blank, "return task"))
saved = ox.Run.load("run.oxrun", task, device="cpu")
same = all(map(torch.equal, run.model.parameters(), live.model.parameters()))
print("reproduced:", same, saved.history.equals(run.history))
"""
OWN_LOOP = """
model = Net()
opt = ox.SGD(lr=0.01).build(model)
display(ox.watch(opt))
while opt.rates == [0.01]:
    opt.backward_step(nn.functional.cross_entropy(model(x), y))
    time.sleep(0.01)
print("steered to", opt.rates)
"""


def test_spike_rewind_fork_compare_and_take_it_away(tmp_path):
    write_notebook(tmp_path / "w/mine.ipynb", DEFINE, SHOW, BUSY, TAKE_AWAY)
    with serve([*COMMAND, tmp_path / "w"], tmp_path) as (server, url):
        (tmp_path / "w/start.ipynb").unlink()
        with browse(url.replace("start.ipynb", "mine.ipynb"), height=1500) as lab:
            lab.open("mine.ipynb")
            lab.run_cell(0), lab.run_cell(1)
            wait_for(lambda: lab.step() > 150)

            lab.run_cell(2)  # the sliders must work while this cell runs
            lab.type("Learning rate", "5")
            wait_for(lambda: max(lab.drawn(index=1)[0]["y"]) > 5)
            lab.command("notebook:interrupt-kernel")
            expect(lab.text("KeyboardInterrupt")).to_be_visible()
            reached = lab.step()
            wait_for(lambda: lab.step() > reached + 50)

            lab.slide("Rewind", 0.03)
            expect(lab.text("Fork at")).to_be_visible()
            lab.type("Learning rate", "0.003")
            expect(lab.text(re.compile(r"AdamW lr=0.003, from step \d+"))).to_be_visible()
            lab.click("Start")
            wait_for(lambda: lab.step() > reached + 50)
            lab.click("Pause")
            expect(lab.text("paused")).to_be_visible()
            losses = {t["name"]: t["y"] for t in lab.drawn(index=1) if t["axis"] == "y"}
            second = next(name for name in losses if "from step" in name)
            assert max(losses[second]) < 1 < 5 < max(losses["AdamW"])

            lab.page.locator(".ox-dashboard").get_by_role("button", name="Save", exact=True).click()
            expect(lab.text("Saved as")).to_be_visible()
            lab.click("Copy as code")
            expect(lab.text(re.compile(r"run\.set\(lr=0\.003\)"))).to_be_visible()
            lab.run_cell(3)
            expect(lab.text("reproduced: True True")).to_be_visible()

            (old,) = workers(server)
            lab.run_cell(1)
            wait_for(lambda: len(now := workers(server)) == 1 and now != [old])
            expect(lab.text("Earlier runs")).to_be_visible()
            assert lab.errors == []


@pytest.mark.parametrize("subshells", [True, False])
def test_watching_a_loop_in_a_busy_cell(tmp_path, subshells):
    write_notebook(tmp_path / "w/start.ipynb", DEFINE, OWN_LOOP)
    if not subshells:
        settings = tmp_path / "jupyter_config_dir/lab/user-settings/@jupyterlab/apputils-extension"
        settings.mkdir(parents=True)
        (settings / "kernels-settings.jupyterlab-settings").write_text(
            '{"commsOverSubshells": "disabled"}'
        )
    with serve([*COMMAND, tmp_path / "w"], tmp_path) as (_, url), browse(url, height=1500) as lab:
        lab.open("start.ipynb")
        lab.run_cell(0), lab.run_cell(1)
        wait_for(lambda: lab.step() > 500 and len(lab.drawn()[0]["y"]) > 400)
        expect(lab.page.get_by_text("set commsOverSubshells")).to_have_count(int(not subshells))
        if subshells:
            lab.type("Learning rate", "0.5")
            expect(lab.text("steered to [0.5]")).to_be_visible()
        assert lab.errors == []


PARTS = """
def loss_fn(model, batch):
    fit = nn.functional.cross_entropy(model(batch[0]), batch[1])
    size = 1e-3 * sum(p.square().sum() for p in model.parameters())
    return {"loss": fit + size, "fit": fit, "<b>%{x}": size}

net = Net()
net.layers[2].eval()
right = {"right": lambda out, y: (out.argmax(1) == y).float().mean()}
task = ox.Task(net, (x[:500], y[:500]), (x[500:], y[500:]), loss_fn=loss_fn, metrics=right)
ox.LiveTraining(task, ox.AdamW(lr=0.01), steps=200, pace=None, device="cpu", view="curves")
"""


def test_a_loss_with_parts_and_a_warning_from_the_worker(tmp_path):
    with notebook(tmp_path, DEFINE + PARTS) as lab:
        lab.run_cell(0)
        expect(lab.text(re.compile("^Step 200 of 200"))).to_be_visible()
        expect(lab.text(re.compile("in eval mode.*layers.2"))).to_be_visible()
        for label in ("fit", "<b>%{x}", "Its parts", "Validation right"):
            expect(lab.plot().locator("text", has_text=label).first).to_be_visible()
        wait_for(lambda: len(lab.drawn()[0]["y"]) == 200)
        lab.click("View")
        lab.choose("Smoothing", "none")
        wait_for(lambda: not any("smoothed" in trace["name"] for trace in lab.drawn()))
        fit, size = (t["y"] for t in lab.drawn() if t["axis"] == "y2" and len(t["y"]) == 200)
        assert lab.drawn()[0]["y"] == pytest.approx([a + b for a, b in zip(fit, size, strict=True)])
        assert not lab.errors
