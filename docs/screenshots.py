"""Retake the pictures in the README, in real JupyterLab."""

import re
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))
from browser.lab import Lab, notebook, wait_for  # noqa: E402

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


def spike_and_fork(lab: Lab) -> None:
    lab.choose("smoothing", "15 steps")
    lab.choose("Speed", "250 steps/s")
    wait_for(lambda: lab.step() > 600)
    lab.type("lr", "0.4")
    lab.text("finished").wait_for(timeout=300_000)
    lab.slide("Rewind", 0.25)
    lab.text("makes a branch").wait_for(timeout=300_000)
    lab.type("lr", "0.01")
    lab.text("2. AdamW").wait_for(timeout=300_000)
    lab.choose("also show", "landscape")
    lab.click("Start")
    lab.text("running").wait_for(timeout=300_000)
    lab.text("finished").wait_for(timeout=300_000)
    # The path of the autosave folder belongs to whoever takes the picture.
    lab.text("Autosaves every").evaluate("note => note.hidden = true")


with tempfile.TemporaryDirectory() as folder, notebook(Path(folder), APP, EXPLORER) as browser:
    browser.run_cell(0)
    browser.plot(1).wait_for(timeout=300_000)
    take(browser, "playground")
    browser.page.get_by_role("tab", name="Live training").click()
    spike_and_fork(browser)
    take(browser, "training")
    browser.page.get_by_role("tab", name="Arena").click()
    browser.text(re.compile("wins, with|It is a tie")).wait_for(timeout=300_000)
    take(browser, "arena")
    browser.run_cell(1)
    browser.text(re.compile(r"error \d")).wait_for(timeout=300_000)
    browser.click("Spectrum")
    browser.text("Spectrum from").wait_for(timeout=300_000)
    take(browser, "explorer", ".ox-dashboard")
