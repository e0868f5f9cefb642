"""The screen, the code and the exports say the same, and what they say is so."""

import copy

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from browser.lab import wait_for
from helpers import decoded, one_weight, refuses, settle, watched
from tasks import X, Y
from torch import nn

import optexplore as ox
from optexplore.dashboards.widgets.parts import descendants
from optexplore.worker.training import TaskSession


def session_of(task, config, **options):
    return TaskSession(ox.task(task), config, {"device": "cpu", **options}, None)


def press(board, label):
    next(w for w in descendants(board) if getattr(w, "description", "") == label).click()


def measured(session):
    while job := session.next_job():
        list(job)
        session.job = None
    return session.report()


def test_a_suggested_rate_is_the_rate_that_trains_and_goes_with_its_optimizer():
    session = session_of("spirals", ox.AdamW(lr=3e-3, schedule=ox.Cosine(warmup=5)), steps=25)
    session.advance(18)
    session.find_rate(None)
    session.look(None, 1, "sharpness")  # leaving its view does not lose it
    report = measured(session)
    assert report.settings.title == "Peak learning rate"
    assert report.settings.rate < report.settings.config.lr / 2
    session.fork(None, ox.SGD())
    assert session.report().suggestion is None
    session.select(0)
    session.set({"beta1": 0.5})
    assert session.report().suggestion is None
    session.set({"beta1": 0.9, "lr": report.suggested_setting})
    assert session.report().suggestion == report.suggestion
    session.single_step()
    assert session.run.history.lr.iloc[-1] == pytest.approx(report.suggestion, rel=0.01)
    session.look(None, 1, "rate finder")
    assert session.report().suggestion is None and "Out of date" in session.report().side.caption
    session.rewind(18)
    assert session.report().suggestion == report.suggestion
    session.reset()
    assert session.report().suggestion is None


def test_the_stability_limit_follows_a_rate_that_is_set_while_paused():
    session = session_of("spirals", ox.SGD(lr=0.1))
    session.advance(10)
    session.look(None, 1, "sharpness")
    assert measured(session).side.traces[1]["y"][-1] == 20
    session.set({"lr": 0.5})
    assert "Out of date" in session.report().side.caption
    side = measured(session).side
    assert side.traces[1]["y"][-1] == 4 and "Out of date" not in side.caption


@pytest.mark.parametrize("view", ["landscape", "sharpness", "layers"])
def test_a_model_that_raises_for_good_is_reported_with_its_line(view):
    calls = []

    class Tiring(nn.Linear):
        def forward(self, x):
            calls.append(1)
            if len(calls) > 30:
                raise RuntimeError("worn out")
            return super().forward(x)

    session = TaskSession(ox.Task(Tiring(4, 2), (X, Y), (X, Y)), ox.Adam(), {}, None)
    session.look(None, 1, view)
    for _ in range(2):
        session.play(True)
        session.advance(None)
        report = measured(session)
        assert not report.running and 'raise RuntimeError("worn out")' in report.problem


def test_a_page_that_is_behind_gets_only_the_newest_frame(dashboard):
    live = dashboard("spirals", steps=10**6, view="curves")
    live.page._hear(None, "pong", [])
    live.page.patience = 1000
    wait_for(lambda: live.report and live.page.is_behind)
    shown = live.report.step
    wait_for(lambda: live._newest and live._newest.step > shown + 300)
    assert live.report.step < shown + 300
    live.page._hear(None, "pong", [])
    assert live.report.step > shown + 300


def test_a_score_is_of_the_step_that_it_names():
    session = session_of("spirals", ox.Adam(lr=0.01), eval_every=25)
    session.advance(70)
    session.fork(40)
    report = session.report()
    truths = [f"{each.run.evaluate()['accuracy']:.1%}" for each in session.branches]
    assert [row.result for row in report.branches] == truths
    assert report.numbers["accuracy at step 40"] == truths[1]
    session.rewind(30)
    then = f"{session.run.fork(25).evaluate()['accuracy']:.1%}"
    assert session.report().numbers["accuracy at step 25"] == then


def test_sharpness_is_named_for_what_it_is():
    for config, preconditioned in ((ox.Adam(), True), (ox.SGD(), False)):
        session = session_of("spirals", config)
        session.advance(5)
        session.look(None, 1, "sharpness")
        side = measured(session).side
        assert ("preconditioner" in side.caption) == preconditioned
        truth = ox.sharpness(session.run, samples=512, preconditioned=preconditioned).values[0]
        assert side.traces[0]["y"][-1] == pytest.approx(truth, rel=0.01)


def test_selecting_a_branch_that_is_not_there_leaves_the_session_working():
    session = session_of("spirals", ox.Adam())
    with refuses("index=3 is over the limit of 0"):
        session.select(3)
    session.single_step()
    assert session.report().step == 1


def test_a_script_says_when_a_module_cannot_be_made_again(capsys):
    task = ox.Task(nn.Linear(4, 2), (X, Y))
    script = ox.Run(task, steps=3, device="cpu").advance().to_script()
    assert "passed as a module" in script
    filled = script.replace('raise NotImplementedError("Return your ox.Task here.")', "return mine")
    for mine in (task, ox.Task(nn.Linear(4, 2), (X, Y))):
        exec(filled, {"mine": mine})
        assert ("another run" in capsys.readouterr().out) == (mine is not task)


def test_the_watch_panel_follows_the_optimizer_and_tells_of_a_nan():
    weight = one_weight()
    opt = ox.SGD(lr=1.0, schedule=ox.Linear()).build([weight], total_steps=5)
    panel = ox.watch(opt)
    opt.backward_step(weight.sum())
    opt.set(lr=0.4)
    panel.set(clip_norm=0.5)
    opt.backward_step(weight.sum())
    assert weight.item() == pytest.approx(-1 - 0.3 * 0.5)
    wait_for(lambda: panel.panel.controls["lr"].box.value == "0.3")
    assert panel.panel.controls["clip_norm"].box.value == "0.5"
    opt.backward_step(weight.sum() * torch.nan)
    wait_for(lambda: "The loss was nan at step 2" in panel.problem.text)
    exec(panel.code(), scope := {})
    assert scope["run"].history.lr[1] == pytest.approx(0.3)
    panel.close()


@pytest.mark.parametrize("ours", [True, False])
def test_watching_lightnings_wrapper(ours):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(1))

        def on_train_start(self):
            self.panel = ox.watch(self.optimizers())

        def training_step(self, batch, index):
            if index == 1:
                self.panel.set(lr=0.5)
            return self.weight.sum()

        def configure_optimizers(self):
            return ox.SGD(lr=1).build(self) if ours else torch.optim.SGD(self.parameters(), lr=1)

    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(range(4)))
    history = watched(module.panel)
    assert history.lr.tolist() == [1, 1, 0.5, 0.5]
    assert history.loss.tolist() == [0, -1, -2, -2.5]


@pytest.mark.slow
def test_the_arena_goes_by_the_request_that_made_its_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arena = ox.Arena(
        "spirals", [ox.SGD(), ox.SGD(nesterov=True, momentum=0.5)], trials=3, steps=10, seeds=2
    )
    try:
        wait_for(lambda: arena.report and arena.report.comparison and arena.result.done)
        code = arena.code()
        arena.panel.controls["steps"].box.value = "99999"
        arena.save_html(tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text("utf-8")
        assert (
            arena.code() == code
            and "steps=10," in page
            and "99999" not in page.partition("<script")[0]
        )
        assert "other settings" in arena.caveat.text and "SGD 2: momentum=0.5" in arena.board.value
        assert "_" not in "".join(arena.board.value.split("<thead>")[1].split("</thead>")[:1])
        title = arena.result.plot("heat map", "SGD 1").layout.annotations[0].text
        assert "SGD 1" in title

        arena.panel.controls["steps"].box.value = "400"
        arena.start()
        wait_for(lambda: arena.report.request.options["steps"] == 400)
        arena.cancel()
        wait_for(lambda: "no verdict" in arena.caveat.text)
        with refuses("not finished"):
            arena.save_config(tmp_path / "winner.yaml")
        press(arena, "CSV")
        assert pd.read_csv("unfinished-comparison.csv").status.str.startswith("unfinished").all()
        assert "Saved as" in arena.notice.text and "no verdict" in arena.caveat.text
        arena.boxes[0].value = False
        arena.start()
        assert not arena.notice.text and "two optimizers" in arena.refusal.text
        arena.boxes[0].value = True
        assert not arena.refusal.text

        arena.worker.process.kill()
        wait_for(lambda: arena.start_button.disabled)
        press(arena, "CSV")
        assert "SIGKILL" in arena.failure.text and arena.failure.button.description == "Restart"
    finally:
        arena.close()


@pytest.mark.slow
def test_a_cancelled_landscape_keeps_its_own_name_and_spectrum_waits_for_the_grid():
    run = ox.Run("spirals", "adam", 40, device="cpu").advance()
    other = run.fork(10, lr=0.01).advance()
    explorer = ox.LandscapeExplorer([run, other], size=25, exact=True)
    try:
        explorer.measure_spectrum()
        wait_for(lambda: explorer.report and explorer.report.spectrum)
        assert explorer.report.landscape.evaluated == 25**2 and not explorer.map.notice
        assert [path["name"] for path in explorer.map.frame["paths"]] == [
            "Adam lr=0.001",
            "Adam lr=0.01",
        ]

        explorer.panel.controls["size"].box.value = "5"
        explorer.run_menu.value = 1
        wait_for(lambda: explorer.report.request.plane.run and explorer.report.spectrum)
        truth = ox.sharpness(other).values[0]
        assert explorer.report.spectrum.largest == pytest.approx(truth, rel=1e-3)
        density, path = explorer.density.figure, explorer.map.frame["paths"][0]
        assert path["name"] == "Adam lr=0.01" and density["data"][0]["line"] == path["line"]
        assert "Adam lr=0.01" in density["layout"]["annotations"][0]["text"]

        code = explorer.code()
        explorer.plane_menu.value = "hessian"
        explorer.cancel()
        wait_for(lambda: explorer.map.notice.startswith("Cancelled"))
        assert "PCA" in explorer.stats.value and explorer.code() == code
        explorer.notice.button.click()
        wait_for(lambda: "Hessian eigenvectors" in explorer.stats.value)
        assert not explorer.notice.text
    finally:
        explorer.close()


def test_the_designer_trains_what_it_draws():
    designer = ox.ScheduleDesigner(
        ox.schedule("torch.ExponentialLR", gamma=0.5, unit="epoch"), steps=100
    )
    runs, send = [], designer.children[1].children[0]
    designer.train = lambda config, **options: runs.append(ox.Run("digits-mlp", config, **options))
    send.click()
    drawn = decoded(designer.rates.frame["paths"][0]["y"])
    np.testing.assert_allclose(runs[0].advance().history.lr, drawn, rtol=1e-6)
    designer.plan_panel.controls["steps_per_epoch"].box.value = "7"
    send.click()
    assert "epochs of 7 steps" in designer.problem.text


def test_the_designer_gives_back_what_it_lent_and_saves(tmp_path):
    noam = ox.AdamW(
        lr=2.0,
        schedule=ox.schedule("nemo.NoamAnnealing", d_model=256, warmup_steps=100, max_steps=300),
    )
    ox.save_config(noam, tmp_path / "noam.yaml")
    designer = ox.ScheduleDesigner(["cosine"])
    first = copy.copy(designer.config)
    designer.then("linear"), designer.remove()
    assert designer.config == first
    designer.load(tmp_path / "noam.yaml")
    designer.add("linear")
    assert designer.design.plan.steps == 300 and designer.config.lr == pytest.approx(
        noam.rates(300).max(), rel=0.05
    )
    designer.save(tmp_path / "mine.yaml")
    assert ox.load_config(tmp_path / "mine.yaml") == designer.config
    designer.choose(1), designer.remove()
    assert designer.design.plan.steps == 1000
    designer.undo.click()
    assert designer.design.plan.steps == 300 and designer.configs[1] == noam


def test_a_saved_design_loads_as_the_same_curve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    designer = ox.ScheduleDesigner(ox.Cosine(warmup=2000))
    assert "warm-up of 2,000 steps is cut off after 1,000" in designer.warnings.text
    press(designer, "Save")
    designer.plan_panel.controls["steps"].box.value = "20000"
    assert not designer.notice.text and not designer.warnings.text
    press(designer, "Save"), press(designer, "Save")
    assert designer.notice.text.endswith("config-3.yaml")
    designer.plan_panel.controls["steps"].box.value = "500"
    press(designer, "Load")
    loaded = designer.rates.frame["paths"][1]
    steps, rates = decoded(loaded["x"]), decoded(loaded["y"])
    cosine = (1 + np.cos(np.pi * (steps - 2000) / 17999)) / 2
    truth = 3e-3 * np.where(steps < 2000, (steps + 1) / 2000, cosine)
    assert steps[-1] == 19999 and rates == pytest.approx(truth, abs=1e-8)
    assert ox.load_config("config-3.yaml") == ox.AdamW(lr=3e-3, schedule=ox.Cosine(warmup=2000))


@pytest.mark.parametrize("surface", ox.surfaces())
def test_tune_never_ends_higher_and_says_what_it_changed(surface):
    playground = ox.Playground(surface, [ox.Lion(lr=0.03), ox.Adam(lr=0.1), ox.SGD(lr=1e-5)])
    before = playground.race
    playground.tune()
    for index, name in enumerate(before.names):
        assert not playground.race.losses[index][-1] > before.losses[index][-1]
        assert (name in playground.notice.text) == (
            playground.racers[index] != before.configs[index]
        )


def test_an_open_code_box_and_the_page_follow_the_screen(tmp_path):
    playground = ox.Playground()
    playground.follow_code(playground.code)
    playground.view_menu.value = "stability map"
    playground.panel.controls["lr"].box.value = "0.00123"
    assert "lr=0.00123" in playground.code_box.code and playground.code_box.copies == 1
    playground.save_html(tmp_path / "race.html")
    assert "Final loss at each setting" in (tmp_path / "race.html").read_text("utf-8")


def test_the_sliders_show_the_settings_at_the_cursor(dashboard):
    live = dashboard("spirals", ox.Adam(lr=0.01), steps=20)
    settle(live)
    live.set(lr=0.5), live.step(), live.step()
    settle(live)
    live.timeline.value = 10
    wait_for(lambda: live.panel.config.lr == 0.01)
    assert "Step 10 of 40" in live.stats.value and live.stats.state == "rewound"
