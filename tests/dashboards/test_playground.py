"""The playground and the schedule designer, driven through their widgets with no browser."""

import ipywidgets
import numpy as np
import pytest
import torch
from helpers import BUILT_IN, DATA

import optexplore as ox
from optexplore.dashboards.widgets.controls import ConfigPanel


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_optimizer_is_offered_with_working_sliders_and_a_map(name):
    playground = ox.Playground(optimizers=["sgd"])
    playground.conditions_panel.controls["steps"].box.value = "30"
    playground.add_menu.value = name
    assert playground.racers[1].name == name
    assert playground.race.losses[1][-1] < playground.race.losses[1][0]
    assert "←" in playground.view.map.frame["arrows"]["equations"]
    for control in playground.panel.controls.values():
        for end in (control.input.max, 0, control.input.max // 2) if control.box else ():
            moved, control.input.value = control.input.value != end, end
            taken = playground.racers[1].get(control.knob.name) == control.notches[end]
            assert taken or control.message.value or not moved
    playground.view_menu.value = "stability map"
    exec(
        playground.code()
        .replace("ox.stability_map(", "found = (ox.stability_map(")
        .replace(").plot()", "))"),
        scope := {},
    )
    np.testing.assert_array_equal(scope["race"].paths, playground.race.paths)
    np.testing.assert_array_equal(scope["found"].loss, playground.stability.result.loss)


def test_schedules_outside_classes_and_limits():
    playground = ox.Playground(optimizers=["sgd", torch.optim.LBFGS])
    for name in playground.schedule_menu.options:
        playground.schedule_menu.value = name
        assert playground.racers[0].schedule.name == name
    playground.schedule_menu.value = "cosine"
    playground.schedule_panel.controls["warmup"].box.value = "20"
    playground.panel.controls["momentum"].box.value = "0.5"
    assert playground.racers[0] == ox.SGD(momentum=0.5, schedule=ox.Cosine(warmup=20))
    for _ in range(11):
        playground.duplicate()
    assert len(playground.racers) == 12 and "12 racers" in playground.problem.note.value


def test_a_loss_that_blows_up_is_called_diverged_everywhere_and_a_notice_ends_with_its_race():
    playground = ox.Playground("ravine", [ox.SGD(lr=0.041), ox.SGD(lr=1)])
    assert 1e15 < playground.race.losses[0][-1] < 1e20  # 25 * 1.05 ** 800
    assert all("diverged" in row.children[-1].text for row in playground.picker.children)
    found = ox.stability_map("ravine", "sgd", ("lr", [0.039, 0.041]), ("momentum", [0]), steps=400)
    assert found.diverged.tolist() == [[False, True]]
    assert ox.race("x^2 - 8000x + y^2", ox.SGD(lr=0.1), (0, 0)).diverged_at == [None]  # at -1.6e7
    playground.tune()
    assert playground.notice.text.count("diverged → final loss") == 2
    playground.move_start(1, 1)
    assert not playground.notice.text


def test_the_page_is_given_only_what_it_can_run():
    def followed(config, surface="ravine"):
        program = ox.Playground(surface, [config]).view.map.frame["program"]
        racer = program and program["racers"][0]
        return racer and {given["name"] for given in racer["inputs"] if "id" in given}

    class Bent(ox.Cosine):
        def value(self, step, base, clock):
            return max(1e-4, base / (1 + step))

    assert {"lr", "momentum", "clip_norm"} <= followed(ox.SGD(schedule="cosine"))
    assert "lr" not in followed(ox.SGD(schedule=Bent()))
    assert not {"lr", "min_step", "beta1"} & followed(ox.Adafactor())
    assert followed(ox.SGD(schedule="plateau")) is followed(ox.SGD(cautious=True)) is None
    assert followed(ox.SGD(), lambda x, y: x * x + y * y) is None


def test_a_bad_formula_keeps_the_picture():
    playground = ox.Playground()
    race = playground.race
    playground.formula.value = "x + <b>"
    assert playground.race is race and "▶&lt;b&gt;" in playground.problem.note.value


def test_closing_leaves_no_widgets():
    ox.Playground().close()
    before = len(ipywidgets.widgets.widget._instances)
    playground, designer = ox.Playground(), ox.ScheduleDesigner()
    for index in range(4):
        playground.choose(index)
    designer.then("step")
    playground.close(), designer.close()
    assert len(ipywidgets.widgets.widget._instances) == before


def test_the_designer_draws_every_schedule_and_its_code_gives_it_back():
    designer = ox.ScheduleDesigner(["constant"], steps=100)
    for name in designer.kind_menu.options:
        designer.kind_menu.value = name
        assert not designer.problem.note.value and designer.design.shape.name == name
        exec(designer.code(), scope := {})
        drawn = np.frombuffer(designer.rates.frame["paths"][0]["y"]["f4"], "<f4")
        np.testing.assert_allclose(drawn, scope["config"].rates(100, **scope["clock"]), rtol=1e-6)
        assert 0.002 < drawn.max() < 0.004 and not designer.warnings.text, name
        has_slider = designer.plan_panel.controls["lr"].layout.display != "none"
        own_rates = "CyclicLR" in name or "T5" in name or name.startswith("brulee.")
        assert has_slider == (not own_rates or name == "brulee.none"), name


def test_any_schedule_can_follow_or_be_followed():
    designer = ox.ScheduleDesigner(["nemo.NoamAnnealing"], steps=100)
    noam, clock = designer.design, {"steps_per_epoch": designer.design.plan.steps_per_epoch}
    for name in designer.kind_menu.options:
        alone = noam.with_shape(name)
        chain = alone.followed_by("constant")
        rates, (first, _) = chain.config.rates(100, **clock), chain.span
        np.testing.assert_allclose(rates[:first], alone.config.rates(first, **clock), err_msg=name)
        assert rates[first:] == pytest.approx(3e-3, rel=0.2), name
        assert chain.without_part().config == alone.config
        assert noam.followed_by(name).config.rates(100, **clock).max() < 0.004, name
    designer.kind_menu.value = "torch.StepLR"
    designer.then("constant")
    designer.part_menu.value = 1
    designer.sizing_panel.controls["length"].box.value = "30"
    designer.panel.controls["gamma"].box.value = "0.5"
    assert designer.config.rates(100)[[24, 29, 30]] == pytest.approx([3e-3, 1.5e-3, 3e-3])


def test_a_change_of_the_designers_menus_draws_once_and_a_refused_one_changes_nothing():
    designer, frames = ox.ScheduleDesigner(["cosine"]), []
    designer.then("linear")
    designer.rates.draw = lambda **frame: frames.append(frame)
    designer.part_menu.value = 1
    designer.kind_menu.value = "one_cycle"
    assert len(frames) == 2 and designer.config.schedule.parts[0].name == "one_cycle"
    before = designer.design
    designer.then("no such schedule")
    assert designer.problem.text and designer.design == before


def test_the_designer_loads_a_nemo_file_and_edits_lists():
    designer = ox.ScheduleDesigner(["multi_step"])
    designer.panel.controls["milestones"].input.value = "[3, 7]"
    assert designer.config.schedule.milestones == (3, 7)
    designer.load(DATA / "reference/configs/01_flat.yaml")
    assert designer.config == ox.load_config(DATA / "reference/configs/01_flat.yaml")
    designer.load("missing.yaml")
    assert "missing.yaml" in designer.problem.note.value and len(designer.configs) == 2


def test_the_designer_shows_a_warm_up_that_is_a_share_of_the_run(tmp_path):
    designer = ox.ScheduleDesigner(["transformers.cosine"])
    (tmp_path / "args.yaml").write_text(
        "learning_rate: 1e-4\nlr_scheduler_type: cosine\nwarmup_ratio: 0.2"
    )
    designer.load(tmp_path / "args.yaml")
    assert designer.panel.controls["warmup_ratio"] in designer.panel.children
    assert "transformers.cosine warmup_ratio=0.2" in designer.code()


def test_a_fold_says_how_many_of_its_options_are_set():
    panel = ConfigPanel(ox.AdamW(), lambda config, name: None)
    assert panel.children[-1].titles == ("More options",)
    panel.change("eps", 1e-3)
    panel.change("cautious", True)
    assert panel.children[-1].titles == ("More options (2 set)",)
