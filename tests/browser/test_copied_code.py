"""After a seeded random sequence of controls, the copied code gives the data on screen."""

import random
import re

import numpy as np
import pytest
from playwright.sync_api import expect

import optexplore as ox
from browser.lab import notebook, wait_for

pytestmark = pytest.mark.browser


def shuffle(lab, seed, count, *actions):
    """Do every action once, and some again, in an order that the seed picks."""
    chance = random.Random(seed)
    chosen = [*actions, *chance.choices(actions, k=count)]
    for action in chance.sample(chosen, len(chosen)):
        action(chance)
        lab.page.wait_for_timeout(400)


def agrees(lab, check):
    """Wait until the code box and the screen hold still, and then check one against the other."""
    lab.press("Copy as code")
    plots = lab.page.locator(".ox-plot:visible")

    def state():
        return lab.copied(), plots.evaluate_all("all => all.map(el => el.dataset.seq)")

    wait_for(lambda: state() == (lab.page.wait_for_timeout(2000) or state()))
    exec(lab.copied(), scope := {"ox": ox})
    check(scope)
    lab.press("Close")
    assert lab.errors == []


def close(drawn, computed, rtol=1e-5):
    computed = np.where(abs(np.asarray(computed)) < 1e38, computed, np.nan)
    np.testing.assert_allclose(np.array(drawn, float), computed, rtol=rtol, atol=1e-30)


def ground(lab):
    return lab.plot().evaluate("el => el.firstChild.data[0].customdata.map(row => Array.from(row))")


def pick_a_row(lab, chance):
    rows = lab.page.locator(".ox-pick:visible")
    rows.nth(chance.randrange(rows.count())).click()


def slide_any(lab, chance, low=0.1, high=0.7):
    labels = lab.page.locator(".ox-side .widget-slider:visible .widget-label").all_inner_texts()
    lab.slide(chance.choice(labels), chance.uniform(low, high))


def playground(lab):
    def formula(chance):
        box = lab.control("f(x, y) =").locator("input")
        box.fill(chance.choice(["x*log(x) + y^2", "(x - 9)^2 + 4(y + 5)^2"]))
        box.press("Enter")

    shuffle(
        lab,
        1,
        4,
        formula,
        lambda c: lab.choose("Surface", c.choice(ox.surfaces())),
        lambda c: lab.choose("Add an optimizer", c.choice(ox.optimizers())),
        lambda c: lab.press(c.choice(["Duplicate", "Remove", "Tune"])),
        lambda c: pick_a_row(lab, c),
        lambda c: slide_any(lab, c),
        lambda c: lab.drag((0.3, 0.3), (c.uniform(0.6, 0.9), 0.8)),
    )
    lab.page.get_by_label("Step shown").locator("visible=true").press("End")

    def check(scope):
        assert [path["name"] for path in lab.drawn("paths")] == scope["race"].names
        for drawn, path in zip(lab.drawn("paths"), scope["race"].paths, strict=True):
            close([drawn["x"], drawn["y"]], path.T)

    agrees(lab, check)


def training(lab):
    wait_for(lambda: lab.step() > 60)

    def train(_):
        lab.page.get_by_role("button", name=re.compile("^(Start|Pause)$")).locator(
            "visible=true"
        ).click()
        lab.page.wait_for_timeout(700)

    shuffle(
        lab,
        2,
        5,
        train,
        train,
        lambda c: slide_any(lab, c, 0.3, 0.6),
        lambda c: lab.slide("Rewind", c.uniform(0, 0.02)),
        lambda c: lab.choose("Optimizer", c.choice(["sgd", "lion", "rmsprop"])),
        lambda c: lab.click("Fork"),
        lambda c: pick_a_row(lab, c),
    )
    lab.press("Step")

    def check(scope):
        losses = {t["name"]: t for t in lab.drawn(index=1) if t["axis"] == "y"}
        assert len(scope["branches"]) == lab.page.locator(".ox-pick:visible").count() > 1
        for name, run in scope["branches"].items():
            close(losses[name]["y"], run.history.loss[losses[name]["x"]], rtol=1e-3)
            assert losses[name]["x"][-1:] == [run.step - 1][: run.step]
        close(ground(lab), scope["land"].loss, rtol=0.02)

    agrees(lab, check)


def designer(lab):
    shapes = ["linear", "step", "nemo.NoamAnnealing", "transformers.cosine", "torch.StepLR"]
    shuffle(
        lab,
        3,
        4,
        lambda c: lab.choose("Overlay a schedule", c.choice(shapes)),
        lambda c: lab.choose("Follow it with another", c.choice(shapes[:2])),
        lambda c: lab.choose("Shape", c.choice(shapes)),
        lambda c: lab.type("Steps", str(c.randrange(200, 900))),
        lambda c: lab.press("Remove"),
        lambda c: pick_a_row(lab, c),
    )

    def check(scope):
        clock = scope["clock"]
        for drawn, (name, config) in zip(lab.drawn("paths"), scope["curves"].items(), strict=True):
            assert drawn["name"] == name
            close(drawn["y"], config.rates(clock["total_steps"], **clock))

    agrees(lab, check)


def arena(lab):
    lab.type("Steps", "30"), lab.type("Trials", "3"), lab.type("Seeds", "2")
    lab.press("Start")
    expect(lab.text("20 of 20")).to_be_visible()
    expect(lab.text(re.compile("wins, with|It is a tie"))).to_be_visible()
    shuffle(
        lab,
        4,
        2,
        lambda c: lab.page.get_by_label(c.choice(["Adagrad", "Lion"]), exact=True).click(),
        lambda c: lab.choose("Judge by", "accuracy"),
        lambda c: slide_any(lab, c),
    )
    expect(lab.text("for other settings")).to_be_visible()

    def check(scope):
        drawn = lab.plot().evaluate("el => el.firstChild.data.map(t => Array.from(t.y))")
        for points, trace in zip(drawn[:4], scope["result"].figure("rates")[0], strict=False):
            close(points, trace["y"], rtol=0.02)

    agrees(lab, check)


def test_the_apps_four_dashboards(tmp_path):
    with notebook(tmp_path, "import optexplore as ox\nox.app('spirals')") as lab:
        lab.run_cell(0)
        tabs = {
            "Playground": playground,
            "Live training": training,
            "Schedules": designer,
            "Arena": arena,
        }
        for title, exercise in tabs.items():
            lab.page.get_by_role("tab", name=title).click()
            lab.plot(1).wait_for()
            exercise(lab)


RUNS = """
import optexplore as ox
run = ox.Run("spirals", ox.Adam(lr=0.01), steps=80, device="cpu").advance()
source = [run, run.fork(20, "sgd").advance()]
"""


def test_the_explorer(tmp_path):
    with notebook(tmp_path, RUNS + "ox.LandscapeExplorer(source, size=13, samples=128)") as lab:
        lab.run_cell(0)
        expect(lab.text(re.compile(r"error \d"))).to_be_visible()
        assert set(wait_for(lab.tags)) == {"Adam", "SGD", "start"}
        for seed, plane in enumerate(["PCA of the path", "random directions"]):
            lab.choose("Plane", plane)
            shuffle(
                lab,
                seed,
                1,
                lambda c: lab.slide("Step", c.uniform(0.2, 0.9)),
                lambda c: lab.slide("Span", c.uniform(0.5, 0.7)),
                lambda c: lab.choose("Data", c.choice(["training", "validation"])),
                lambda c: lab.drag((0.2, 0.3), (c.uniform(0.6, 0.9), 0.6)),
            )

            def check(scope):
                close(ground(lab), scope["land"].loss, rtol=0.01)
                close(lab.drawn("paths")[1]["x"], scope["land"].lines()[1]["x"], rtol=0.01)

            agrees(lab, check)
