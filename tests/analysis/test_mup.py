import json
import math

import pytest
import torch
from helpers import ROOT
from tasks import Mixed, fill_with_waves, mixed_data
from torch import nn

import optexplore as ox
from optexplore.analysis.mup import Mup, rms
from optexplore.problems.builtin_tasks import CharTransformer

THEIRS = json.loads((ROOT / "tests/data/mup.json").read_text())


def mixed(width):
    return ox.Task(lambda: Mixed(width), mixed_data(), batch_size=24)


@pytest.mark.parametrize("case", THEIRS["cases"], ids=lambda case: case["name"])
def test_training_follows_the_mup_package(case):
    mup = Mup(mixed(THEIRS["base"]), ox.optimizer(case["name"], **case["args"]))
    wide = ox.Task(fill_with_waves(Mixed(THEIRS["width"])), mixed_data(), batch_size=24)
    run = ox.Run(wide, mup.config(wide), steps=10).advance()
    assert list(run.history.loss) == pytest.approx(case["losses"], rel=1e-6)


def test_initial_weights_are_as_large_as_the_mup_package_makes_them():
    model = Mup(mixed(THEIRS["base"]), ox.Adam()).task(mixed(THEIRS["width"])).make_model(5)
    sizes = {name: rms(param) for name, param in model.named_parameters()}
    assert sizes == pytest.approx(THEIRS["sizes"], rel=0.2)


def test_a_fixed_deviation_is_scaled_too_and_the_users_module_is_left_alone():
    def make(width):
        model = Mixed(width)
        nn.init.normal_(model.conv.weight, std=0.02)
        return ox.Task(model, mixed_data())

    torch.manual_seed(0)
    wide = make(32)
    scaled = Mup(make(8), ox.Adam()).task(wide).make_model(0)
    assert rms(scaled.conv.weight) == pytest.approx(0.01, rel=0.15)
    assert rms(wide.model.conv.weight) == pytest.approx(0.02, rel=0.05)


def rates(config, model):
    opt = config.build(model)
    held = {param: group["lr"] for group in opt.param_groups for param in group["params"]}
    return {name: held[param] for name, param in model.named_parameters()}


@pytest.mark.parametrize(
    ("config", "hidden", "head"),
    [  # an orthogonal step should have a spectral norm of sqrt(outputs / inputs)
        (ox.Muon(lr=1), 1, 0.5),
        (ox.Muon(lr=1, adjust_lr_fn="match_rms_adamw"), 0.5, 0.25),
        (
            ox.Adam(lr=1, groups=[ox.Group(lambda _, p: p.ndim == 3, optimizer=ox.Lion(lr=2))]),
            0.5,
            0.25,
        ),
        (ox.LAMB(lr=1), 0.5, 1),
        (ox.Lion(lr=1, groups=[ox.Group("head", lr_mult=2), ox.Group("conv.weight")]), 0.25, 0.5),
        (ox.optimizer(torch.optim.RAdam, lr=1), 0.25, 0.25),
    ],
)
def test_other_rules_and_the_users_own_groups(config, hidden, head):
    found = rates(Mup(mixed(8), config).config(mixed(32)), Mixed(32))
    assert (found["conv.weight"], found["head.weight"]) == pytest.approx((hidden, head))
    assert found["embed.weight"] == found["conv.bias"] == 1


def text(width, tied=False):
    def model():
        made = CharTransformer(11, 1, width, width // 8, 4)
        if tied:
            made.head.weight = made.embed.weight
        return made

    tokens = mixed_data()[0]
    return ox.Task(model, (tokens, tokens.roll(1, 1)), batch_size=24)


def test_the_coordinate_check_tells_mup_from_the_rest_and_it_says_what_it_cannot_set():
    widths, config = {"task.width": [16, 128]}, ox.Adam(lr=0.003)
    assert ox.coordinate_check(text, config, widths, seeds=1).passed
    plain = ox.coordinate_check(text, config, widths, seeds=1, mup=False)
    assert "head" in plain.failing and "embed" not in plain.failing and "fails" in repr(plain)
    tied = ox.coordinate_check(text, config, widths | {"task.tied": True}, seeds=1)
    assert tied.failing == ["head"] and math.isclose(tied.slopes["head"], 1, abs_tol=0.35)
    attention, sharing = Mup(text(16, True), config).cannot_set(text(32, True))
    assert "attention's scale" in attention and "embed.weight" in sharing
