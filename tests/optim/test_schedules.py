import math
import pickle

import numpy as np
import pytest
import torch
from helpers import one_weight, rates_used, reference, refuses
from hypothesis import given, strategies as st

import optexplore as ox

REFERENCE = reference("reference/schedules.json")
ENDING = ["cosine", "linear", "polynomial", "warmup_stable_decay", "one_cycle"]


def rates(schedule, n, lr=1.0, **clock):
    return ox.SGD(lr=lr, schedule=schedule).rates(n, **clock)


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["id"])
def test_reference(case):
    schedule = ox.schedule(f"{case['source']}.{case['name']}", **case["args"])
    assert pickle.loads(pickle.dumps(schedule)) == schedule == ox.schedule(schedule.to_dict())
    config = ox.SGD(lr=case["lr"], momentum=0.5, schedule=schedule)
    repeat = 3 if case["unit"] == "epoch" else 1
    clock = {
        "total_steps": case.get("total_steps"),
        "steps_per_epoch": case.get("steps_per_epoch", repeat),
    }
    expected = np.repeat(case["values"], repeat)
    tolerance = {"rtol": 1e-9, "atol": case.get("atol", 1e-15)}
    np.testing.assert_allclose(config.rates(len(expected), **clock), expected, **tolerance)

    opt, seen = config.build([one_weight()], **clock), []
    for _ in expected:
        seen.append((opt.param_groups[0]["lr"], opt.param_groups[0]["momentum"]))
        opt.step()
    np.testing.assert_allclose([lr for lr, _ in seen], expected, **tolerance)
    np.testing.assert_allclose([m for _, m in seen], case.get("momentum", 0.5), atol=1e-7)


@pytest.mark.parametrize(
    "case", REFERENCE["upstream_defects_do_not_match"], ids=lambda c: c["name"]
)
def test_upstream_defects_are_not_reproduced(case):
    schedule = ox.schedule(f"{case['source']}.{case['name']}", **case["args"])
    ours = rates(schedule, 40, case["lr"], steps_per_epoch=1)
    assert not np.allclose(ours, case["values"])
    assert ours[5] == pytest.approx(0.1)  # the top: the end of warm-up, or the cycle's peak


def test_nemo_corners():
    full = ox.schedule("nemo.WarmupHoldAnnealLinear", warmup_steps=4, hold_steps=6, max_steps=10)
    assert rates(full, 12)[9:].tolist() == [1, 0, 0]
    assert rates(ox.schedule("nemo.T5InverseSquareRootAnnealing"), 5)[[0, 4]].tolist() == [1, 0.5]
    with refuses("not both"):
        ox.schedule("nemo.CosineAnnealing", warmup_steps=1, warmup_ratio=0.1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("StepLR", {"step_size": 7, "gamma": 0.5}),
        ("MultiStepLR", {"milestones": [3, 3, 11]}),
        ("ExponentialLR", {"gamma": 0.9}),
        ("ConstantLR", {}),
        ("LinearLR", {"start_factor": 0.1, "total_iters": 9}),
        ("PolynomialLR", {"total_iters": 20, "power": 2}),
        ("CosineAnnealingLR", {"T_max": 20, "eta_min": 0.01}),
        ("CosineAnnealingWarmRestarts", {"T_0": 4, "T_mult": 2, "eta_min": 0.01}),
        (
            "CyclicLR",
            {"base_lr": 0.1, "max_lr": 1, "step_size_up": 4, "mode": "exp_range", "gamma": 0.9},
        ),
        ("OneCycleLR", {"max_lr": 2.0, "total_steps": 30}),
        ("OneCycleLR", {"max_lr": 2.0, "total_steps": 30, "anneal_strategy": "linear"}),
    ],
)
def test_torchs_schedulers(name, options):
    theirs = torch.optim.SGD([one_weight()], lr=0.5, momentum=0.9)
    scheduler = getattr(torch.optim.lr_scheduler, name)(theirs, **options)
    ours = ox.SGD(lr=0.5, momentum=0.9, schedule=ox.schedule(f"torch.{name}", **options))
    ours = ours.build([one_weight()])
    for _ in range(30):
        for key in ("lr", "momentum"):
            assert ours.param_groups[0][key] == pytest.approx(
                theirs.param_groups[0][key], abs=1e-12
            )
        for stepper in (ours, theirs, scheduler):
            stepper.step()


@given(st.sampled_from(ENDING), st.integers(0, 30), st.integers(10, 100), st.floats(0, 0.5))
def test_our_decays_warm_up_reach_the_floor_and_hold(name, warmup, rest, floor):
    total = warmup + rest
    curve = rates(ox.schedule(name, warmup=warmup, floor=floor), total + 5, total_steps=total)
    np.testing.assert_allclose(curve[:warmup], np.arange(1, warmup + 1) / max(warmup, 1))
    np.testing.assert_allclose(curve[total - 1 :], floor, atol=1e-12)
    assert (curve[warmup:] >= floor - 1e-12).all() and curve.max() <= 1 and curve[total - 2] > floor


def test_cosine_formula_and_lengths():
    expected = [(1 + math.cos(math.pi * step / 9)) / 2 for step in range(10)]
    np.testing.assert_allclose(rates(ox.Cosine(), 10), expected)
    np.testing.assert_allclose(rates(ox.Cosine(total_steps=10), 10, total_steps=999), expected)
    np.testing.assert_allclose(
        rates(ox.Cosine(unit="epoch"), 30, steps_per_epoch=3), np.repeat(expected, 3)
    )
    assert (rates(ox.Cosine(warmup=0.29), 100) == rates(ox.Cosine(warmup=29), 100)).all()


@pytest.mark.parametrize("warmup", [1.0, "1.0", 2.5, -1, True, float("nan"), float("inf"), "soon"])
def test_bad_warmup(warmup):
    with refuses("warmup"):
        ox.Cosine(warmup=warmup)


def test_missing_lengths_are_named_when_building():
    for schedule in (
        ox.Cosine(warmup=10),
        ox.Constant(warmup=0.1),
        ox.Constant(total_steps=9).then(ox.Linear()),
    ):
        with refuses("total_steps"):
            ox.SGD(schedule=schedule).build([one_weight()])
    with refuses("steps_per_epoch"):
        rates("brulee.step", 5)


def test_chain_and_product():
    chain = ox.Constant(total_steps=2).then(ox.Linear(total_steps=3)).then(0.5 * ox.Constant())
    assert rates(chain, 7).tolist() == [1, 1, 1, 0.5, 0, 0.5, 0.5]
    a, b = ox.Cosine(warmup=3), ox.Step(step_size=4)
    np.testing.assert_allclose(rates(a * b, 20, lr=2), 2 * rates(a, 20) * rates(b, 20))
    with refuses("own length"):
        ox.Cosine().then(ox.Linear())


def test_a_schedule_drives_other_hyperparameters():
    config = ox.AdamW(
        weight_decay=0.4, schedules={"weight_decay": "linear", "beta1": ox.Constant(warmup=2)}
    )
    opt = config.build([one_weight()], total_steps=5)
    assert opt.param_groups[0]["betas"] == (0.45, 0.999)
    opt.step()
    opt.set(weight_decay=0.8)
    assert (opt.get("weight_decay"), opt.get("momentum")) == (pytest.approx(0.6), 0.9)
    with refuses("follows a schedule"):
        opt.set(momentum=0.5)
    with refuses("no effect"):
        ox.Rprop(schedule="cosine")


@given(
    st.lists(st.floats(0.1, 2), max_size=40),
    st.integers(0, 3),
    st.integers(0, 2),
    st.sampled_from(["min", "max"]),
)
def test_plateau_equals_torch(metrics, patience, cooldown, mode):
    options = {
        "factor": 0.5,
        "patience": patience,
        "cooldown": cooldown,
        "mode": mode,
        "threshold": 0.05,
    }
    theirs = torch.optim.SGD([one_weight()], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(theirs, min_lr=0.1, **options)
    config = ox.SGD(lr=1.0, schedule=ox.Plateau(floor=0.1, **options))
    ours = config.build([one_weight()])
    for metric in metrics:
        scheduler.step(metric)
        ours.observe(metric)
        state, ours = ours.state_dict(), config.build([one_weight()])
        ours.load_state_dict(state)
        assert ours.rates == [theirs.param_groups[0]["lr"]]


def test_registering_a_schedule():
    for _ in range(2):  # as when its cell is run again

        @ox.register_schedule("test_sawtooth")
        def sawtooth(step, period=2):
            return 1 - step % period / period

    weight = one_weight()
    opt = ox.SGD(lr=1, schedule=ox.schedule("Test_Sawtooth", period=4, warmup=2)).build([weight])
    assert rates_used(opt, weight, 5) == [0.5, 1, 1, 0.75, 0.5]
    for taken in ("cosine", "none", "test_sawtooth", "nemo.CosineAnnealing"):
        with refuses("taken"):
            ox.register_schedule(taken, lambda step: 1)
