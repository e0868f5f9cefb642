"""Training under a dashboard in real JupyterLab, against the same `Run` with no dashboard.

The landscape is off. The kernel takes the two in turns. Chromium draws on the same machine, so with
few cores it competes with the training.
"""

import json
import sys
import tempfile
from pathlib import Path

from timing import header, ratio, report

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browser.lab import browse, serve, wait_for, write_notebook

SHOW = """
import json, time, optexplore as ox
from optexplore.worker.session import Session
live = ox.LiveTraining({task!r}, "adamw", steps=10**6, pace=None, start=False, view="curves")
run = ox.Run({task!r}, "adamw", **live.options)
live
"""
MEASURE = """
rates = {"live": [], "headless": []}
for _ in range(8):
    first, started = run.step, time.perf_counter()
    run.advance(progress=False, until=lambda: time.perf_counter() > started + 8)
    rates["headless"].append((run.step - first) / (time.perf_counter() - started))
    first, started = live.worker.call(Session.report).result().step, time.perf_counter()
    live.start()
    time.sleep(8)
    live.worker.call(Session.play, False).result()
    taken = time.perf_counter() - started
    rates["live"].append((live.worker.call(Session.report).result().step - first) / taken)
    time.sleep(1)
json.dump(rates, open("rates.json", "w"))
"""


def measure(task: str, scratch: Path) -> None:
    write_notebook(scratch / "start.ipynb", SHOW.format(task=task), MEASURE)
    command = [Path(sys.executable).with_name("optexplore"), "lab", scratch]
    with serve(command, scratch) as (_, url), browse(url, height=1400) as lab:
        lab.open("start.ipynb")
        lab.run_cell(0)
        lab.step()
        lab.run_cell(1)
        result = scratch / "rates.json"
        wait_for(lambda: result.exists() and result.stat().st_size, 300)
        frames = int(lab.plot().get_attribute("data-seq"))
    rates = json.loads(result.read_text())
    print(
        {name: [round(rate) for rate in values] for name, values in rates.items()},
        f"{frames} frames",
    )
    report(f"{task}, dashboard over headless", ratio(rates["live"][1:], rates["headless"][1:]), 0.9)


header()
for name in sys.argv[1:] or ["digits-mlp", "text-transformer"]:
    with tempfile.TemporaryDirectory() as folder:
        measure(name, Path(folder))
