"""From a slider or a drag to the repainted picture, with 8 racers of 500 steps, in real JupyterLab.

The rival is a plotly FigureWidget with the same contour, whose slider swaps in ready-made paths.
Both are timed in the page, from the event until the browser has painted the new picture. As a
pointer's are, each event is delivered at the beginning of a frame. A sweep moves in every frame,
while the kernel's answers arrive, and gives the mean time between frames.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from timing import header, report

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browser.lab import notebook

OURS = """
import ipywidgets, optexplore as ox, plotly.graph_objects as go
names = ["adam", "sgd", "rmsprop", "adamw", "lion", "adagrad", "nadam", "radam"]
racers = [ox.tune("rosenbrock", name, gentle=True) for name in names]
board = ox.Playground("rosenbrock", racers)
board.conditions_panel.change("steps", 500)
board
"""
THEIRS = """
board.close()
ready = [ox.race("rosenbrock", racers, (-0.5 - i / 40, 2.6)).paths for i in range(30)]
figure, slider = go.FigureWidget(ox.race("rosenbrock", racers).plot()), ipywidgets.IntSlider()
def redraw(change):
    with figure.batch_update():
        for trace, path in zip(figure.data[-8:], ready[change.new]):
            trace.x, trace.y = path.T
slider.observe(redraw, "value")
ipywidgets.VBox([slider, figure])
"""
TIME = """async ([kind, sweep]) => {
  const ours = document.querySelector('.ox-plot');
  const graph = document.querySelector('.js-plotly-plot');
  const within = kind === 'theirs' ? '' : '.ox-picker ~ *';
  const slider = document.querySelector(`${within} .noUi-target`);
  const drawn = () => new Promise(done => {
    if (kind === 'theirs') return graph.once('plotly_afterplot', done);
    const watcher = new MutationObserver(() => { watcher.disconnect(); done(); });
    watcher.observe(ours, {attributeFilter: ['data-seq']});
  });
  const {xaxis, yaxis} = graph._fullLayout, box = graph.getBoundingClientRect();
  const at = i => ({bubbles: true, clientX: box.left + xaxis._offset + xaxis.c2p(-0.5 - i / 40),
                    clientY: box.top + yaxis._offset + yaxis.c2p(2.6)});
  const ground = graph.querySelector('.nsewdrag');
  if (kind === 'drag') ground.dispatchEvent(new PointerEvent('pointerdown', at(0)));
  const move = i => {
    if (kind === 'drag') window.dispatchEvent(new PointerEvent('pointermove', at(i)));
    else slider.noUiSlider.set(kind === 'theirs' ? i : 25 + i);
  };
  const frame = () => new Promise(requestAnimationFrame);
  const times = [];
  for (let i = 1; i < (sweep ? 126 : 26); i++) {
    await frame();
    const began = performance.now();
    if (sweep) {
      move(1 + Math.abs(25 - i % 50));
      times.push(began);
      continue;
    }
    const done = drawn(), seq = ours?.dataset.seq;
    move(i);
    if (ours?.dataset.seq === seq) await done.then(frame);  // it missed the event's own frame
    await new Promise(painted => setTimeout(painted));
    times.push(performance.now() - began);
    await new Promise(next => setTimeout(next, 300));
  }
  window.dispatchEvent(new PointerEvent('pointerup'));
  return sweep ? [(times.at(-1) - times[5]) / (times.length - 6)] : times.slice(5);
}"""

header()
with tempfile.TemporaryDirectory() as folder, notebook(Path(folder), OURS, THEIRS) as lab:
    lab.run_cell(0)
    lab.plot(1).wait_for()
    lab.page.get_by_role("button", name="Play").wait_for()
    times = {
        name: statistics.median(lab.page.evaluate(TIME, [name.split()[0], "sweep" in name]))
        for name in ("slider", "drag", "slider sweep", "drag sweep")
    }
    print(", ".join(f"{kind} {value:.1f} ms" for kind, value in times.items()), flush=True)
    lab.run_cell(1)
    lab.page.locator(".ox-dashboard").wait_for(state="detached")
    lab.page.locator(".js-plotly-plot .annotation").first.wait_for()
    lab.page.wait_for_timeout(3000)
    times["theirs"] = statistics.median(lab.page.evaluate(TIME, ["theirs", False]))
print(f"FigureWidget {times['theirs']:.0f} ms")
report("slider, milliseconds", times["slider"], at_most=16)
report("dragging the start, milliseconds", times["drag"], at_most=16)
report("slider, speed over FigureWidget", times["theirs"] / times["slider"], 3)
report("dragging the start, speed over FigureWidget", times["theirs"] / times["drag"], 2)
