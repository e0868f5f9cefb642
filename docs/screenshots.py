"""Retake the animation and the pictures in the README, in real JupyterLab."""

import io
import re
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))
from browser.lab import Lab, notebook  # noqa: E402

APP = "import optexplore as ox\napp = ox.app()\napp"
EXPLORER = """
app.close()
run = ox.Run("digits-mlp", ox.SGD(lr=0.2, momentum=0.9), steps=400).advance()
ox.LandscapeExplorer([run, run.fork(at=16, optimizer=ox.Adam(lr=0.01)).advance()])
"""


def take(lab: Lab, name: str, what: str = ".ox-app") -> None:
    lab.page.mouse.move(0, 0)
    lab.page.wait_for_timeout(1000)
    lab.page.locator(what).screenshot(path=HERE / f"images/{name}.png")


def film(lab: Lab, frames: list[Image.Image], seconds: float) -> None:
    end, box = time.monotonic() + seconds, lab.page.locator(".ox-dashboard:visible").bounding_box()
    while (started := time.monotonic()) < end:
        frames.append(Image.open(io.BytesIO(lab.page.screenshot(clip=box))).convert("RGB"))
        lab.page.wait_for_timeout(1000 * max(0, started + 0.4 - time.monotonic()))


def steer_spike_rewind_and_fork(lab: Lab) -> None:
    frames: list[Image.Image] = []
    lab.text("on a plane through").wait_for()
    film(lab, frames, 4)
    lab.type("Peak learning rate", "0.006")
    film(lab, frames, 3)
    lab.type("Peak learning rate", "0.3")
    film(lab, frames, 4)
    for share in (0.2, 0.14, 0.08, 0.04):
        lab.slide("Rewind", share)
        film(lab, frames, 0.8)
    lab.choose("Optimizer", "sgd")
    lab.control("Momentum").wait_for()
    lab.type("Peak learning rate", "0.1")
    lab.type("Momentum", "0.9")
    lab.press("Start")
    film(lab, frames, 9)
    lab.press("Pause")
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
    notebook(Path(folder), APP, EXPLORER, height=800) as browser,
):
    browser.run_cell(0)
    browser.plot(1).wait_for(timeout=300_000)
    browser.text("step 800").wait_for()
    take(browser, "playground")
    browser.page.get_by_role("tab", name="Live training").click()
    steer_spike_rewind_and_fork(browser)
    browser.page.get_by_role("tab", name="Arena").click()
    browser.text(re.compile("wins, with|It is a tie")).wait_for(timeout=300_000)
    take(browser, "arena")
    browser.page.set_viewport_size({"width": 1280, "height": 880})
    browser.run_cell(1)
    browser.text(re.compile(r"error \d")).wait_for(timeout=300_000)
    browser.click("Spectrum")
    browser.text("Spectrum from").wait_for(timeout=300_000)
    take(browser, "explorer", ".ox-dashboard")
