"""Retake the animation and the pictures in the README, in real JupyterLab."""

import io
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))
from browser.lab import Lab, notebook  # noqa: E402

os.environ["OMP_NUM_THREADS"] = "1"  # filming keeps a core busy
APP = "import optexplore as ox\napp = ox.app()\napp"
EXPLORER = """
run = ox.Run("digits-mlp", ox.SGD(lr=0.2, momentum=0.9), steps=400).advance()
ox.LandscapeExplorer([run, run.fork(at=16, optimizer=ox.Adam(lr=0.01)).advance()])
"""


SETUP = """%load_ext optexplore
import time, torch
from torch import nn
app.close()
images, labels = ox.task("digits-mlp").train.tensors
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters(), 0.001)
loss_fn = nn.functional.cross_entropy
picks = torch.randint(len(images), (1500, 64))
loader = (time.sleep(0.02) or (images[rows], labels[rows]) for rows in picks)  # as a larger model
"""
CELL = """%%explore
for x, y in loader:
    optimizer.zero_grad()
    loss_fn(model(x), y).backward()
    optimizer.step()"""


def take(lab: Lab, name: str, what: str = ".ox-app") -> None:
    lab.page.mouse.move(0, 0)
    lab.page.wait_for_timeout(1000)
    lab.page.locator(what).screenshot(path=HERE / f"images/{name}.png")


def film(lab: Lab, frames: list[Image.Image], seconds: float) -> None:
    end, box = time.monotonic() + seconds, lab.page.locator(".jp-Cell").nth(2).bounding_box()
    box["height"] = frames[0].height if frames else box["height"]
    while (started := time.monotonic()) < end:
        frames.append(Image.open(io.BytesIO(lab.page.screenshot(clip=box))).convert("RGB"))
        lab.page.wait_for_timeout(1000 * max(0, started + 0.4 - time.monotonic()))


def steer_spike_rewind_and_fork(lab: Lab) -> None:
    frames: list[Image.Image] = []
    lab.text("on a plane through").wait_for()
    film(lab, frames, 6)
    lab.type("Learning rate", "0.3")
    film(lab, frames, 5)
    lab.command("notebook:interrupt-kernel")
    lab.text("interrupted").wait_for()
    for share in (0.5, 0.3, 0.15):
        lab.slide("Rewind", share)
        film(lab, frames, 0.8)
    lab.choose("Optimizer", "sgd")
    lab.control("Momentum").wait_for()
    lab.type("Learning rate", "0.1")
    lab.type("Momentum", "0.9")
    lab.choose("Speed", "60 steps/s")
    lab.press("Start")
    film(lab, frames, 10)
    lab.press("Load into my model")
    film(lab, frames, 2)
    # One palette for all, so that what does not move costs nothing.
    palette = frames[-1].quantize(255, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [200] * len(rest) + [2500]
    first.save(
        HERE / "images/training.gif", save_all=True, append_images=rest, duration=durations, loop=0
    )


with (
    tempfile.TemporaryDirectory() as folder,
    notebook(Path(folder), APP, SETUP, CELL, EXPLORER, height=800) as browser,
):
    browser.run_cell(0)
    browser.plot(1).wait_for(timeout=300_000)
    browser.text("step 800").wait_for()
    take(browser, "playground")
    browser.page.get_by_role("tab", name="Arena").click()
    browser.text(re.compile("wins, with|It is a tie")).wait_for(timeout=300_000)
    take(browser, "arena")
    browser.page.set_viewport_size({"width": 1280, "height": 1020})
    browser.run_cell(1), browser.run_cell(2)
    browser.plot().wait_for()
    browser.page.locator(".jp-Cell").nth(2).evaluate("cell => cell.scrollIntoView()")
    steer_spike_rewind_and_fork(browser)
    browser.run_cell(3)
    browser.text(re.compile(r"error \d")).wait_for(timeout=300_000)
    browser.click("Spectrum")
    browser.text("Spectrum from").wait_for(timeout=300_000)
    take(browser, "explorer", ".ox-dashboard >> nth=-1")
