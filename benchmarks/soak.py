"""Twenty minutes of edits, forks and reloads, and fifty dashboards opened and closed.

It prints the memory of the kernel, the worker and the page as it goes. Pass a number of minutes to
change the length.
"""

import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

from timing import header, report

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browser.lab import Lab, notebook, wait_for, workers

LIVE = "import optexplore as ox\nlive = ox.LiveTraining(steps=10**6)\nlive"
CYCLE = """
live.close()
made = globals().get("made", 0) + 1
kinds = [ox.Playground, ox.LiveTraining, ox.ScheduleDesigner, ox.Arena]
kinds.append(lambda: ox.LandscapeExplorer("spirals"))
print(f"dashboard {made}.")
kinds[made % 5]()
"""


def memory(lab: Lab, when: str) -> list[float]:
    """Megabytes in the kernel, the workers and the page's JavaScript heap."""
    kernel = next(p for p in lab.server.children() if "ipykernel" in " ".join(p.cmdline()))
    page = lab.page.context.new_cdp_session(lab.page)
    page.send("HeapProfiler.collectGarbage")
    heap = page.send("Runtime.getHeapUsage")["usedSize"]
    sizes = [kernel.memory_info().rss, sum(w.memory_info().rss for w in workers(lab.server)), heap]
    print(
        f"{when}: kernel {{:.0f}}, worker {{:.0f}}, page {{:.0f}} MB".format(
            *(s / 2**20 for s in sizes)
        )
    )
    return sizes


def compare(early: list[float], late: list[float]) -> None:
    for name, before, after in zip(("kernel", "worker", "page"), early, late, strict=True):
        if before:
            report(f"{name}, at the end over half way", after / before, at_most=1.2)


def steer(lab: Lab, minutes: float) -> None:
    chance, started, readings = random.Random(0), time.monotonic(), []
    for turn in itertools.count(1):
        lab.type("lr", f"{10 ** chance.uniform(-3.5, -2):.2g}")
        lab.choose(
            "also show", chance.choice(["nothing", "landscape", "sharpness", "layers: weight norm"])
        )
        if turn % 10 == 0:
            lab.click("Fork")
        if turn % 25 == 0:
            lab.page.reload()
            lab.plot().wait_for()
        lab.page.wait_for_timeout(5000)
        if time.monotonic() - started > 15 * minutes * (len(readings) + 1):
            readings.append(memory(lab, f"turn {turn}, step {lab.step():,}"))
            if len(readings) == 4:
                return compare(readings[1], readings[3])


def cycle(lab: Lab) -> None:
    readings = []
    for count in range(1, 51):
        lab.run_cell(1)
        lab.text(f"dashboard {count}.").wait_for()
        lab.plot().wait_for()
        if count in (5, 25, 50):
            readings.append(memory(lab, f"dashboard {count}"))
    for name, before, after in zip(
        ("kernel", "page"), readings[0][::2], readings[2][::2], strict=True
    ):
        print(f"{name}: {(after - before) / 45 / 2**20:.1f} MB more for each dashboard")
    wait_for(lambda: not workers(lab.server))
    print("No worker is left.")


header()
with tempfile.TemporaryDirectory() as folder, notebook(Path(folder), LIVE, CYCLE) as browser:
    browser.run_cell(0)
    browser.plot().wait_for()
    browser.command("docmanager:save")
    steer(browser, float(sys.argv[1]) if sys.argv[1:] else 20)
    cycle(browser)
    print(f"Errors in the page: {sorted(set(browser.errors))}")
