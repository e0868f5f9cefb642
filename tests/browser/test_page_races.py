"""Races that run in the page: their paths against Python's, and an exported page by hand."""

import re

import numpy as np
import pytest
import torch
from helpers import BUILT_IN
from playwright.sync_api import expect

import optexplore as ox
from browser.lab import browse, wait_for
from optexplore.dashboards.playground import sliders_for
from optexplore.dashboards.widgets.plot import static
from optexplore.problems.surfaces import FUNCTIONS
from optexplore.races.in_page import Slider, race_program, racer_program

pytestmark = pytest.mark.browser

STEPS, NOISE = 30, Slider("noise", "Noise", (0.0, 0.3))
WALK = """([program, moves]) => program.racers.map((racer, index) => {
  const { x, y, lost, reached } = walk(program, racer, new Map(Object.entries(moves[index])));
  return [Array.from(x, (at, t) => [at, y[t]]), lost, reached];
})"""


class Decaying(ox.OptimizerConfig):
    """A user's rule that has names that mean something in JavaScript."""

    alert: float = 0.5

    def rule(xp, h, t, w, g, window=1.0):
        window = window * h.alert
        return w - h.lr * (1 + window) * xp.sign(g) * abs(g) ** 0.5, {"window": window}


class Branching(ox.OptimizerConfig):
    shrink: float = 0.0

    def rule(xp, h, t, w, g):
        return (w * (1 - h.shrink) if h.shrink else w) - h.lr * g, {}


@pytest.fixture(scope="module")
def lab():
    with browse("about:blank") as lab:
        lab.page.add_script_tag(content=static("plot/race.js"))
        yield lab


def compare(lab, surface, cases, steps=STEPS):
    """Each case is a config, its program, and the changes that its sliders make in the page."""
    land = ox.surface(surface)
    start = [land.start[0] + 0.125, land.start[1] - 0.25]
    program = race_program(land, [case[1] for case in cases], NOISE, land.start, steps, 0, seed=3)
    moves = [
        {f"0.{name}": value for name, value in changes.items()} | {"start": start, "noise": 0.3}
        for _, _, changes in cases
    ]
    configs = [config.replace(**changes) for config, _, changes in cases]
    truth = ox.race(land, configs, start, steps, noise=0.3, seed=3)
    for index, (path, *ending) in enumerate(lab.page.evaluate(WALK, [program, moves])):
        about = f"{configs[index]!r} on {land.name}"
        np.testing.assert_allclose(path, truth.paths[index], 1e-8, 1e-10, err_msg=about)
        assert ending == [truth.diverged_at[index], truth.reached_at[index]], about
    return truth


def programmed(config, steps=STEPS):
    return config, racer_program(config, steps, sliders_for(config, "0"))


def test_every_optimizer_on_every_surface_and_with_every_slider(lab):
    racers = [programmed(ox.optimizer(name, lr=0.003)) for name in BUILT_IN]
    for surface in ox.surfaces():
        compare(lab, surface, [(*racer, {"lr": 0.01}) for racer in racers])
    racers += [programmed(ox.Adam(lr=0.1, clip_norm=1, amsgrad=True)), programmed(ox.Adafactor())]
    cases = []
    for config, program in racers:
        for given in (given for given in program["inputs"] if "id" in given):
            stops = list(given["stops"].values())
            cases += [(config, program, {given["name"]: stops[i]}) for i in (0, len(stops) // 2)]
    moved = {name for _, _, changes in cases for name in changes}
    assert {"momentum", "beta2", "weight_decay", "clip_norm", "clip_value", "eps"} <= moved
    compare(lab, "saddle", cases)


def test_schedules_formulas_users_rules_and_endings(lab):
    shapes = ["cosine", "linear", "one_cycle", "restarts", "transformers.linear"]
    configs = [ox.SGD(lr=0.01, momentum=0.5, schedule=name) for name in shapes]
    configs += [ox.Adam(schedule=ox.Cosine(warmup=5, floor=1e-4), schedules={"beta1": "linear"})]
    cases = [(*programmed(config), {"lr": 0.02}) for config in [*configs, Branching()]]
    cases += [(*cases[-2][:2], {"beta1": 0.5}), (*programmed(Decaying()), {"alert": 0.9})]
    assert not re.search("alert|window", cases[-1][1]["step"])
    terms = [
        f"{name}({'2 + x^2, y' if n == 2 else '0.3 + y^2/9'})" for name, (n, _) in FUNCTIONS.items()
    ]
    compare(lab, f"({' + '.join(terms)})/50", cases)
    sgd = programmed(ox.SGD(), 200)
    rates = [(*sgd, {"lr": rate}) for rate in (0.035, 0.041, 1.0)]
    ended = compare(lab, "ravine", rates, steps=200)
    assert list(ended.table.status) == ["finished", "diverged", "diverged"]
    assert ended.reached_at[0] and np.isfinite(ended.paths[1]).all()
    assert compare(lab, "sqrt(x + 3) + y^2", rates, steps=200).diverged_at[2]


def test_an_exported_page_keeps_its_sliders_and_says_what_is_fixed(lab, tmp_path):
    racers = [ox.SGD(lr=0.001), ox.SGD(lr=0.002), torch.optim.LBFGS]
    playground = ox.Playground("ravine", racers)
    playground.conditions_panel.change("steps", 60)
    playground.save_html(tmp_path / "race.html")
    page = lab.open_file(tmp_path / "race.html")
    saved = page.drawn("paths")
    expect(page.text("Fixed, since only Python can run them: LBFGS")).to_be_visible()
    page.click("SGD lr=0.002")
    page.page.get_by_label("Learning rate").press("End")
    lost = ox.race("ravine", ox.SGD(lr=1), steps=60).diverged_at[0]
    expect(page.page.get_by_role("button", name=f"SGD lr=1 diverged at {lost}")).to_be_visible()
    page.drag_pixels(page.point(-2.5, 1), page.point(-1, -1))
    first, _, fixed = page.drawn("paths")
    truth = ox.race("ravine", racers[0], (first["x"][0], first["y"][0]), 60)
    assert abs(first["x"][0] + 1) < 0.03 and fixed == saved[2]
    np.testing.assert_allclose(first["y"], truth.paths[0][:, 1])
    np.testing.assert_allclose(page.drawn("paths", 1)[0]["y"], truth.losses[0])
    arrows = page.plot().evaluate("el => el.oxFrame.arrows")
    np.testing.assert_allclose(arrows["−gradient"][0], -truth.surface.gradient(*truth.paths[0][0]))
    assert arrows["step size"][0] == pytest.approx([1, 1]) and "−momentum" not in arrows
    page.page.get_by_role("button", name="Reset", exact=True).click()
    wait_for(lambda: page.drawn("paths") == saved)
    assert page.errors == [] and page.hosts <= {None}
    playground.close()
