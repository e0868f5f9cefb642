"""How often the live landscape is redrawn in real JupyterLab, and whether its cost grows.

The browser notes each time that it draws a map of another step, at the default pace and share:
first for one branch, and then for a spiked one and a fork of it.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import header, report

import optexplore as ox
from optexplore.worker.session import Session
from optexplore.worker.training import TaskSession

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browser.lab import Lab, notebook, wait_for

WATCH = """seconds => new Promise(done => {
    const [times, plot] = [[], document.querySelector(".ox-plot")];
    let last = null;
    const timer = setInterval(() => {
        const caption = document.querySelector(".ox-caption").textContent;
        const step = caption.match(/through step (\\S+)/)[1];
        const ground = String(plot.firstChild.data[0].z[0]);
        if (last?.step !== step && last?.ground !== ground) {
            times.push(performance.now() / 1000);
            last = { step, ground };
        }
    }, 50);
    setTimeout(() => {
        clearInterval(timer);
        done([...times, performance.now() / 1000]);
    }, 1000 * seconds);
})"""


def gaps(lab: Lab, what: str) -> None:
    first, seconds = lab.step(), np.diff(lab.page.evaluate(WATCH, 20))
    print(f"{what}: median gap {np.median(seconds):.2f} s, {(lab.step() - first) / 20:.0f} steps/s")
    report(f"{what}, longest gap between maps in seconds", seconds.max(), at_most=2)


def map_seconds(session: Session, step: int) -> float:
    """The median cost of ten maps, 60 steps apart."""
    session.advance(step - session.run.step)
    times = []
    for _ in range(11):
        session.advance(60)
        started = time.perf_counter()
        list(session.landscape.measure())
        session.landscape.picture("landscape")
        times.append(time.perf_counter() - started)
    return float(np.median(times[1:]))


header()
SHOW = "import optexplore as ox\nox.LiveTraining('digits-mlp', steps=6000, autosave=False)"
with tempfile.TemporaryDirectory() as folder, notebook(Path(folder), SHOW, height=800) as browser:
    browser.run_cell(0)
    browser.text("on a plane through").wait_for()
    gaps(browser, "one branch")
    browser.type("Peak learning rate", "0.3")
    spiked = browser.step()
    wait_for(lambda: browser.step() > spiked + 100)
    browser.slide("Rewind", 0.05)
    browser.click("Fork at")
    browser.text("from step").wait_for()
    browser.click("Start")
    gaps(browser, "after a spike and a fork")

long = TaskSession(ox.task("digits-mlp"), ox.AdamW(), {"steps": 10**6}, None)
costs = {}
for reached in (1000, 10_000, 100_000):  # rougher ground takes more points, up to a fixed limit
    taken, points = map_seconds(long, reached), long.landscape.map.land.evaluated
    costs[reached] = taken / points
    print(f"At step {reached:,} a map takes {taken:.3f} s, for {points} points")
report("its time for each point, at 100,000 over 1,000", costs[100_000] / costs[1000], at_most=1.25)
