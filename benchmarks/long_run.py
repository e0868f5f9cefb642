"""Whether anything grows between step 10,000 and step 100,000, besides the history itself.

It also times forks near the end of a run that has been saved and loaded.
"""

import pickle
import tempfile
from pathlib import Path

import psutil
from timing import header, in_turns, ratio, report

import optexplore as ox
from optexplore.dashboards.widgets.plot import encode
from optexplore.worker.session import Session
from optexplore.worker.training import TaskSession


def session_at(step: int) -> Session:
    options = {"steps": 200_000, "device": "cpu", "eval_every": 25, "snapshot_mb": 4}
    session = TaskSession(ox.task("digits-mlp"), ox.AdamW(), options, autosave=None)
    session.run.advance(step, progress=False)
    return session


def history_bytes(session: Session) -> int:
    return sum(16 * len(series.steps) for series in session.run.timeline.history.columns.values())


header()
early, late = session_at(10_000), session_at(10_000)
memory, history = psutil.Process().memory_info().rss, history_bytes(late)
late.run.advance(90_000, progress=False)
grown = psutil.Process().memory_info().rss - memory
allowed = 4 * 2**20 + history_bytes(late) - history
print(f"memory grew by {grown / 2**20:.1f} MB; budget and history allow {allowed / 2**20:.1f} MB")
report("growth over the allowance", grown / allowed, at_most=1)

sizes = [len(pickle.dumps(encode(session.report().traces))) for session in (early, late)]
print(f"a frame is {sizes[0]:,} bytes at step 10,000 and {sizes[1]:,} at step 100,000")
report("bytes per frame, late over early", sizes[1] / sizes[0], at_most=1.1)

rivals = {"early": lambda: early.run.advance(200), "late": lambda: late.run.advance(200)}
times = in_turns(rivals, rounds=15)
report("time per step, late over early", ratio(times["late"], times["early"]), at_most=1.1)

with tempfile.TemporaryDirectory() as folder:
    run = ox.Run("digits-mlp", "adamw", 20_000, device="cpu").advance(progress=False)
    run.save(file := Path(folder, "run.oxrun"))
    loaded, size = ox.Run.load(file, device="cpu"), file.stat().st_size
print(f"a saved run of 20,000 steps takes {size / 1e6:.1f} MB")
rivals = {back: lambda back=back: loaded.fork(at=20_000 - back) for back in range(1, 600, 40)}
times = in_turns(rivals | {"steps": lambda: early.run.advance(200)}, rounds=3)
slowest = max(ratio(times[back], times["steps"]) for back in rivals)
report("slowest fork in its last 600 steps, over 200 steps", slowest, at_most=1)
