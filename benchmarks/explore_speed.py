"""A cell under `%%explore` in real JupyterLab, against the same cell plain and only recorded.

The training has one thread, so that a core is spare. The landscape is on. The worker's start, and
Chromium's drawing, are on the same machine and within the time.
"""

import json
import sys
import tempfile
from pathlib import Path

from timing import header, ratio, report

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browser.lab import notebook, wait_for

MEASURE = """%load_ext optexplore
import json, tempfile, time, torch, optexplore as ox
from torch import nn
torch.set_num_threads(1)
X, Y = torch.randn(4096, 256), torch.randint(10, (4096,))
CELL = '''
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10))
opt, started = torch.optim.AdamW(model.parameters()), time.perf_counter()
for rows in torch.randint(4096, ({steps}, {size})):
    opt.zero_grad()
    nn.functional.cross_entropy(model(X[rows]), Y[rows]).backward()
    opt.step()
taken = time.perf_counter() - started
'''
times, ends, mapped = {{"plain": [], "recorded": [], "explore": []}}, set(), []
for _ in range(3):
    for way in times:
        if way == "explore":
            get_ipython().run_cell_magic("explore", "board", CELL)
            mapped.append(bool(board.report.side and board.report.side.frame))
            board.close()
        elif way == "recorded":
            with tempfile.TemporaryDirectory() as folder, ox.record(folder=folder):
                exec(CELL)
        else:
            exec(CELL)
        times[way].append(taken)
        ends.add(model[0].weight.detach().numpy().tobytes())
json.dump([times, len(ends), mapped], open("times.json", "w"))
"""

header()
size, steps = 2048, 1000
with tempfile.TemporaryDirectory() as folder:
    result = Path(folder, "times.json")
    with notebook(Path(folder), MEASURE.format(size=size, steps=steps)) as lab:
        lab.run_cell(0)
        wait_for(lambda: result.exists() and result.stat().st_size, 900)
    times, endings, mapped = json.loads(result.read_text())
assert endings == 1 and all(mapped), "the weights differed, or no landscape was drawn"
print(f"{1000 * min(times['plain']) / steps:.0f} ms a step, and the same weights each time")
report("speed over the plain cell's", ratio(times["plain"], times["explore"]), 0.9)
print(f"  over the recorded cell's {ratio(times['recorded'], times['explore']):.3g}")
