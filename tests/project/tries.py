"""What each lesson tells its reader to try, done in its kernel once its cells have run."""

import re

import nbformat
import numpy as np
from helpers import decoded, wait_for
from IPython import get_ipython

import optexplore as ox

TRIES = {}


def tried(words):
    """Say which Try a function does. A Try that is added or reworded has none, and fails."""
    return lambda function: TRIES.setdefault(words, function)


def tries_in(notebook):
    texts = (cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    return re.findall(r"\bTry\b[:* ]*(.*?)\n\n", "\n\n".join([*texts, ""]), re.S)


def do_tries(path):
    lesson = Lesson(nbformat.read(path, 4))
    for words in tries_in(lesson.notebook):
        TRIES[words](lesson)


class Lesson:
    def __init__(self, notebook):
        self.notebook, self.shell = notebook, get_ipython()

    def __getitem__(self, name):
        return self.shell.user_ns[name]

    def shown(self, kind):
        """The last thing of some kind that a cell displayed."""
        return [value for value in self["Out"].values() if isinstance(value, kind)][-1]

    def run_with(self, old, new, to_the_end=True):
        """Edit the one cell that has `old`, and run it again, perhaps with all that follow."""
        cells = [cell.source for cell in self.notebook.cells if cell.cell_type == "code"]
        (place,) = (place for place, cell in enumerate(cells) if old in cell)
        for cell in [cells[place].replace(old, new), *(cells[place + 1 :] if to_the_end else [])]:
            ran = self.shell.run_cell(cell)
            ran.raise_error()
        return ran.result


def everything_in(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from everything_in(child)


def control(board, label):
    """The button, box or menu that a reader knows by its label."""
    for widget in everything_in(board):
        if hasattr(widget, "knob") and widget.knob.title == label:
            return widget.box
        if getattr(widget, "description", None) == label:
            return widget
    raise AssertionError(f"Nothing is labelled {label}")


def sent_to_training(board):
    """Note the configs that would be trained below a dashboard. Browser tests see that open."""
    sent = []
    board.train = lambda config, **options: sent.append(config)
    return sent


@tried(
    "click the second racer, and move *Momentum* both ways. Which value arrives first? "
    "Below about 0.65 this rate is too high, and it diverges."
)
def momentum(lesson):
    board, races = lesson.shown(ox.Playground), {}
    board.choose(1)
    for value in (0.64, 0.66, 0.68, 0.8, 0.9):
        control(board, "Momentum").value = str(value)
        races[value] = board.race
    losses = races.pop(0.64).losses[1]
    assert not losses[-1] < 1000 * losses[0]
    arrivals = [race.reached_at[1] for race in races.values()]
    assert min(arrivals) < min(arrivals[0], arrivals[-1])


@tried(
    "move *Rotation*. Adam's loss curve changes, and SGD's does not. Then set it back to 0, drag "
    "the step slider under the map to 1, and read Adam's *step size*: it differs by axis."
)
def rotation(lesson):
    board = lesson.shown(ox.Playground)
    adam, sgd = board.race.losses
    control(board, "Rotation").value = "45"
    assert abs(np.log10(board.race.losses[0] / adam)).max() > 1
    np.testing.assert_allclose(board.race.losses[1], sgd, rtol=1e-6)
    control(board, "Rotation").value = "0"
    arrows = board.view.map.frame["arrows"]
    sizes = decoded(arrows["step size"])[1]
    assert arrows["name"] == "Adam" and sizes.max() > 10 * sizes.min()


@tried(
    "compare the three loss curves at the lower right. Then drag the rings to make a schedule "
    "that ends lower still, and send it to live training."
)
def rings(lesson):
    board = lesson.shown(ox.ScheduleDesigner)

    def endings():
        return [decoded(path["y"])[-1] for path in board.losses.frame["paths"]]

    before = endings()
    board.rates.handlers["drag"](1, 300, 0.001)
    assert len(before) == 3 and endings()[2] < min(before) / 2
    sent = sent_to_training(board)
    control(board, "Send to live training").click()
    assert sent == [board.config]


@tried(
    "compare the solid and dotted curves on the right. Where they part, the run was off the "
    "plane. Then change *Plane* to random directions, and to Hessian eigenvectors: how much of "
    "the path does each hold?"
)
def planes(lesson):
    board, shares = lesson.shown(ox.LandscapeExplorer), {}

    def landscape():
        return board.report and board.report.landscape

    for plane in ("pca", "random", "hessian"):
        control(board, "Plane").value = plane
        wait_for(lambda plane=plane: landscape() and landscape().kind == plane)
        shares[plane] = landscape().explained
        wait_for(lambda: f"{landscape().explained:.0%}" in board.stats.value)
        solid, dotted = (decoded(trace["y"]) for trace in board.along.figure["data"])
        assert not np.allclose(solid, dotted, rtol=0.05)
    assert shares["pca"] > 0.8 and max(shares["random"], shares["hessian"]) < 0.2


@tried(
    "type 3 into *Learning rate*, and watch the loss spike. Drag *Rewind* to before the spike, "
    "set the rate to 0.003, and press *Start*. Then press *Copy as code*."
)
def rescue(lesson):
    live = lesson["live"]

    def losses_from(step):
        wait_for(lambda: live.run.step > step + 20)
        return live.run.history.loss[step : step + 20]

    losses_from(0)
    live.set(lr=3)
    step = live.run.edits[-1].step
    assert losses_from(step).max() > 10
    live.rewind(step - 10)
    live.set(lr=0.003)
    live.start()
    assert losses_from(step).max() < 1 and len(live.branches) == 2
    assert "lr=0.003" in live.code()


@tried(
    "tick two more optimizers and press *Start*. Whose valley of good rates is widest? "
    "Click a point to watch that trial train."
)
def valleys(lesson):
    board = lesson.shown(ox.Arena)
    for name in ("RMSprop", "Lion"):
        control(board, name).value = True
    control(board, "Start").click()
    wait_for(lambda: board.report and board.report.comparison)
    wait_for(lambda: len(board.result.entries) == 4 and board.result.done, 200)
    assert len({trace.name for trace in board.result.plot("rates").data}) == 4
    sent = sent_to_training(board)
    board.rates.handlers["pick"]([3, 0])
    assert sent == [board.result.entries[3].tuning[0].trial.config]


@tried("set `rate` to 0.001, and run the cells again. Does the gap still grow?")
def calm_rate(lesson):
    wild = lesson["found"].gaps.max()
    lesson.run_with("rate = 0.3", "rate = 0.001")
    assert lesson["found"].gaps.max() < wild / 100


@tried(
    "watch plain momentum overshoot. Press *Tune* for a fair race, and try other surfaces. "
    "Does caution always pay?"
)
def caution(lesson):
    board = lesson.shown(ox.Playground)
    cautious, plain = (np.diff(losses).max() for losses in board.race.losses)
    assert plain > 1 and cautious < 0.01
    pays = set()
    for surface in ("himmelblau", "non-smooth-valley"):
        control(board, "Surface").value = surface
        control(board, "Tune").click()
        cautious, plain = board.race.reached_at
        if cautious and plain:
            pays.add(cautious < plain)
    assert pays == {True, False}


@tried(
    "choose `transformers.cosine` from *Overlay a schedule*, and zoom in on the first steps. "
    "Each framework warms up in its own way."
)
def overlay(lesson):
    board = lesson.shown(ox.ScheduleDesigner)
    control(board, "Overlay a schedule").value = "transformers.cosine"
    nemo, theirs = (decoded(path["y"]) for path in board.rates.frame["paths"])
    assert theirs[0] == 0 < nemo[0] < nemo[1] and np.isclose(theirs.max(), nemo.max(), rtol=0.01)


@tried(
    "in the first cell, add `nn.utils.clip_grad_norm_(model.parameters(), 0.1)` above "
    "`optimizer.step()`, and run all the cells again. The fork has the script's clipping too, "
    "and now it is the one that ends lower."
)
def clipping(lesson):
    def ending(name):
        return lesson[name].history.loss.tail(20).mean()

    assert ending("bolder") > 2 * ending("run")
    clip = "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"
    lesson.run_with("optimizer.step()", f"{clip}; optimizer.step()")
    assert ending("bolder") < ending("run") / 2


@tried(
    "set `lr=1` and run the cell again, to get `lr-too-high`. Then put the rate back and set "
    "`zero_grad=False`, to get `stale-gradients`."
)
def faults(lesson):
    assert lesson.shown(type(lesson["report"])).verdict == "healthy"
    edits = {"lr-too-high": "lr=1, zero_grad=True", "stale-gradients": "lr=0.05, zero_grad=False"}
    for cause, edit in edits.items():
        old, new = "other, x, lr=0.05, zero_grad=True", f"other, x, {edit}"
        report = lesson.run_with(old, new, to_the_end=False)
        assert [found.cause for found in report.findings] == [cause]
        assert report.findings[0].place.startswith("a notebook cell, line ")


@tried(
    "set `mup=True` in the first cell, and run all the cells again. The lines here become level, "
    "the curves' bottoms line up, and the small model's rate serves the large one."
)
def mup(lesson):
    assert not lesson["check"].passed
    lesson.run_with("mup=False", "mup=True")
    rates = lesson["study"].table.lr
    assert lesson["check"].passed and rates.max() < 1.5 * rates.min()
    assert lesson["reused"] < 1.5 * lesson["predicted"]
