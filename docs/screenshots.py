"""Retake the README's pictures, in real JupyterLab."""

import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))
from browser.lab import browse, serve, wait_for  # noqa: E402

with tempfile.TemporaryDirectory() as folder:
    command = [Path(sys.executable).with_name("optexplore"), "lab", Path(folder, "notebooks")]
    with serve(command, Path(folder)) as (_, url), browse(url) as lab:
        app = lab.page.locator(".ox-app")
        lab.plot(1).wait_for()
        app.screenshot(path=HERE / "images/playground.png")

        lab.page.get_by_role("tab", name="Live training").click()
        lab.choose("smoothing", "15 steps")
        lab.choose("Speed", "250 steps/s")
        wait_for(lambda: lab.step() > 600)
        lab.type("lr", "0.4")
        lab.text("finished").wait_for()
        lab.slide("Rewind", 0.25)
        lab.text("makes a branch").wait_for()
        lab.type("lr", "0.01")
        lab.text("2. AdamW").wait_for()
        lab.click("Start")
        lab.text("running").wait_for()
        lab.text("finished").wait_for()
        # The path of the autosave folder belongs to whoever takes the picture.
        lab.text("Autosaves every").evaluate("note => note.hidden = true")
        lab.page.mouse.move(0, 0)
        lab.page.wait_for_timeout(500)
        app.screenshot(path=HERE / "images/training.png")
