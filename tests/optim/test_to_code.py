"""`config.to_code()`: code that is run without optexplore, and set beside the config."""

import argparse
import copy
import functools
import importlib
import math
from math import tanh as squash
from typing import ClassVar

import numpy as np
import pytest
import torch
from helpers import BUILT_IN, loss_of, refuses, run_alone, small_model, train, weights
from IPython.core.compilerop import CachingCompiler
from torch import nn

import optexplore as ox
from optexplore.optim.schedules.base import SCHEDULES, Clock

STEPS, EPOCH = 12, 5


def made(config, model, steps=STEPS):
    make = run_alone(config.to_code())["make_optimizer"]
    return make(model, steps, *[EPOCH][: make.__code__.co_argcount - 2])


def advance(model, optimizer, scheduler, steps, closure=False):
    for step in steps:

        def backward(step=step):
            optimizer.zero_grad()
            (loss := loss_of(model, step)).backward()
            return loss

        if not closure:
            backward()
        optimizer.step(closure=backward if closure else None)
        scheduler.step()


def check(config, make_model=small_model, closure=False):
    """The code gives our weights, through a checkpoint halfway."""
    ours, theirs = make_model(), make_model()
    opt = config.build(ours, STEPS, EPOCH)
    assert not torch.equal(train(ours, opt, STEPS), weights(theirs))
    pair = made(config, theirs)
    advance(theirs, *pair, range(5), closure)
    if config.ema_decay is None:
        saved, pair = copy.deepcopy([each.state_dict() for each in pair]), made(config, theirs)
        for each, state in zip(pair, saved, strict=True):
            each.load_state_dict(state)
    advance(theirs, *pair, range(5, STEPS), closure)
    torch.testing.assert_close(weights(theirs), weights(ours), rtol=1e-6, atol=1e-8)
    if hasattr(pair[0], "averaged_weights"):
        theirs.load_state_dict(pair[0].averaged_weights(), strict=False)
    opt.eval()
    torch.testing.assert_close(weights(theirs), weights(ours), rtol=1e-6, atol=1e-8)
    return pair[0]


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_optimizer_alone_and_with_every_option(name):
    plain = ox.optimizer(name)
    found = type(check(plain))
    assert found is plain.torch_class or plain.torch_class is None
    decay = {"weight_decay": 0.1} if "weight_decay" in plain.knobs else {}
    options = {"lr": 0.02, "clip_norm": 0.4, "clip_value": 0.2, "decay_bias_and_norm": False}
    options["groups"] = [ox.Group("3", lr_mult=3), ox.Group("*.bias", lr=0.01, lr_mult=2)]
    if plain.knobs["lr"].live:
        options["schedule"] = ox.Cosine(warmup=0.25, floor=1e-3)
    config = plain.replace(**options, **decay)
    check(config, closure=True)
    check(config.replace(cautious=True, ema_decay=0.8))


def test_caution_leaves_adafactors_decay_as_its_rule_has_it():
    code = ox.Adafactor(lr=0.1, weight_decay=0.1, cautious=True).to_code()
    rms = "param.detach().float().square().mean().sqrt()"
    assert f'shrink = group["weight_decay"] * group["lr"] * {rms}\n' in code


def test_torchs_other_classes():
    check(ox.optimizer(torch.optim.ASGD, lr=0.1, lambd=0.01, maximize=True, cautious=True))
    check(ox.optimizer(torch.optim.LBFGS, lr=0.1, max_iter=2, clip_norm=0.5), closure=True)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.table, self.body = nn.Linear(2, 5), nn.Embedding(5, 2), small_model()
        self.table.weight = self.head.weight

    def forward(self, x):
        return self.head(self.body(x))


def test_muon_knows_a_tied_table_and_a_groups_own_choice():
    model = Tied().double()
    groups = [ox.Group("body.1", orthogonalize="all")]
    config = ox.Muon(lr=0.02, groups=groups, adamw_lr_mult=0.3)
    for each in config, config.replace(cautious=True, decay_bias_and_norm=False):
        check(each, lambda: copy.deepcopy(model))


def test_groups_with_their_own_rules():
    least = 2
    groups = [
        ox.Group("3.weight", optimizer=ox.Prodigy(d0=1e-2, weight_decay=0.1), lr_mult=0.5),
        ox.Group(lambda name, p: p.ndim >= least, optimizer=Smooth(lr=0.03)),
        ox.Group(["1.bias", "3"], optimizer=ox.ScheduleFreeAdamW(weight_decay=0.2)),
        ox.Group("0", optimizer=ox.Adagrad(initial_accumulator_value=0.5)),
    ]
    curves = {"weight_decay": ox.Linear(), "clip_norm": ox.Linear(floor=0.1)}
    config = ox.AdamW(lr=0.01, groups=groups, schedules=curves, clip_norm=1.0)
    check(config.replace(schedule="torch.OneCycleLR", decay_bias_and_norm=False))
    check(config.replace(cautious=True), closure=True)


def test_patterns_see_through_wrappers_but_not_through_a_layer_called_module():
    config = ox.SGD(groups=[ox.Group("0", lr_mult=2)])
    wrapped = nn.ModuleDict({"module": nn.ModuleDict({"_orig_mod": small_model()})})
    assert len(made(config, wrapped)[0].param_groups) == 2
    mixed = nn.ModuleDict({"module": small_model(), "0": nn.Linear(1, 1)})
    assert len(made(config, mixed)[0].param_groups[1]["params"]) == 2


def test_clipping_comes_after_a_scaler():
    config, ours, theirs = ox.AdamW(eps=1.0, lr=1.0, clip_norm=0.5), small_model(), small_model()
    train(ours, config.build(ours), 1)
    optimizer, scaler = made(config, theirs)[0], torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(theirs)).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(weights(theirs), weights(ours))


# Values to try for each option of a schedule. A case takes one of each, if they fit together.
TRIALS = {
    **dict.fromkeys(["warmup", "decay"], (0, 1, 7, 0.2, 0.99)),
    **dict.fromkeys(["floor", "min_lr", "eta_min", "warmup_min_lr"], (0, 0.01)),
    **dict.fromkeys(["warmup_steps", "hold_steps", "constant_steps"], (None, 1, 4)),
    **dict.fromkeys(["warmup_ratio", "hold_ratio", "constant_ratio"], (None, None, 0.04, 0.13)),
    **dict.fromkeys(["step_size", "step_size_up", "period", "T_0", "total_iters"], (1, 3, 7)),
    **dict.fromkeys(["growth", "T_mult", "cycle_mult", "n_cycles", "cycle_len"], (1, 2)),
    **dict.fromkeys(["num_warmup_steps", "num_decay_steps"], (0, 0, 1, 6)),
    **dict.fromkeys(["timescale", "step_size_down", "num_stable_steps"], (None, 5)),
    **dict.fromkeys(["total_steps", "max_steps", "T_max", "total_num_steps"], (None, 17)),
    **dict.fromkeys(["gamma", "power", "pct_start", "num_cycles", "start"], (0.25, 0.7, 1.0)),
    **dict.fromkeys(["min_lr_ratio", "warmup_min_ratio", "cos_min_ratio"], (0, 0.2)),
    **dict.fromkeys(["max_lr", "warmup_max_lr", "min_lr_rate"], (None, 0.3)),
    **{"num_training_steps": (None, 17), "max_warmup_steps": (None, 2), "d_model": (1, 16)},
    **{"warmup_num_steps": (1, 6), "base_lr": (0, 0.02), "largest": (0.001, 0.0001, 0.1)},
    **{"milestones": ((), (2, 9)), "cycle_momentum": (True, False), "lr_end": (0, 0.01)},
    "points": ([(3, 0.5)], [(0, 1), (0.3, 0.2), (9, 0.7), ("end", 0)], [("end", 1), (29, 0.4)]),
}


def check_curves(config, steps):
    """The rate and all that is scheduled, as each step finds them, to beyond the run's end."""
    model, clock = nn.Linear(1, 1), Clock(steps, EPOCH)
    optimizer, scheduler = made(config, model, steps)
    driven = config.curves(0, clock)
    for step in range(steps + 8):
        optimizer.step()
        expected = {name: config.get(name) for name in driven} | config.curves(step, clock)
        for name in driven:
            found = optimizer.param_groups[0][name]
            assert found == pytest.approx(expected[name], abs=1e-14), (config, steps, step, name)
        scheduler.step()


@pytest.mark.parametrize("name", [n for n in ox.schedules() if n not in ("chain", "product")])
def test_every_schedule(name):
    random, knobs, tried = np.random.default_rng(0), SCHEDULES.find(name).knobs, 0
    choices = {n: TRIALS.get(n, knob.choices) for n, knob in knobs.items()}
    for _ in range(300):
        options = {n: each[random.integers(len(each))] for n, each in choices.items() if each}
        steps = int(random.choice([1, 2, 8, 30, 30, 30]))
        try:
            config = ox.SGD(lr=0.1, momentum=0.5, schedule=ox.schedule(name, **options))
            config.rates(steps + 8, steps, EPOCH)
        except ox.OptexploreError:
            continue
        check_curves(config, steps)
        if (tried := tried + 1) == 8:
            break
    assert tried == 8


def test_chains_products_and_other_curves():
    cycle = ox.schedule("torch.OneCycleLR", total_steps=6)
    chain = cycle.then(ox.Cosine(warmup=0.3, total_steps=7)).then(ox.Cosine(floor=0.01))
    curves = {"weight_decay": ox.Linear(warmup=2) * ox.Step(unit="epoch", step_size=1)}
    for schedule in chain, 0.5 * chain * ox.schedule("fastai.fit_one_cycle"):
        check_curves(ox.SGD(lr=0.1, weight_decay=0.2, schedule=schedule, schedules=curves), 24)
    groups = [ox.Group("0", weight_decay=0.3, beta2=0.5)]
    curves |= {"beta2": ox.Linear(floor=0.6)}
    check(ox.Adan(lr=0.02, weight_decay=0.1, schedule=chain, schedules=curves, groups=groups))
    check(ox.Adafactor(warmup_init=True, groups=[ox.Group("0", lr_mult=1e4)]))


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_plateau(mode):
    plateau = ox.schedule("plateau", patience=1, cooldown=1, warmup=4, floor=1e-3, mode=mode)
    config, model = ox.SGD(lr=0.5, schedule=plateau * ox.Linear(floor=0.1)), nn.Linear(1, 1)
    opt, (optimizer, scheduler) = config.build(model, 30), made(config, model, 30)
    for metric in np.random.default_rng(0).normal(size=30):
        for each in opt, optimizer, scheduler:
            each.step()
        opt.observe(metric)
        scheduler.observe(metric)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(opt.rates[0])
    assert scheduler.state_dict()["cuts"] > 2


def test_a_long_run_is_a_few_lines():
    code = ox.AdamW(schedule=ox.Cosine(warmup=2000, total_steps=20_000)).to_code()
    assert len(code.splitlines()) < 30


KEPT, ARGS = {"mean": 0.9}, argparse.Namespace(ramp=3)


@functools.cache
def share(t: int) -> float:
    return squash(t / ARGS.ramp)


def softly(ops, x, *, by=math.pi):
    return x / (ops.rms(x) + ops.sqrt(by))


class Smooth(ox.OptimizerConfig):
    maximize: bool = False

    @staticmethod
    def rule(ops, h, t: int, w: torch.Tensor, g, mean=0.0):
        # A comment that the copy keeps.
        mean = sum(part for part in (KEPT["mean"] * mean, softly(ops, g)))
        return w - h.lr * share(t) * mean, {"mean": mean}


def test_a_rule_of_ones_own_brings_what_it_needs():
    check(Smooth(lr=0.02, maximize=True))
    assert "# A comment that the copy keeps." in Smooth().to_code()


class Clamped(ox.Lion):
    LIMIT: ClassVar = torch.tensor([0.01], dtype=torch.float64)

    def rule(xp, h, t, w, g, **state):
        new, state = ox.Lion.rule(xp, h, t, w, g, **state)
        return w + xp.minimum(new - w, Clamped.LIMIT), state


def test_a_rule_may_call_a_built_in_one():
    check(Clamped(lr=0.02))


class Spectral(ox.OptimizerConfig):
    weight_decay: float = 0.3

    def rule(xp, h, t, w, g):
        if len(w.shape) < 2:
            return w - h.lr * xp.clip(xp.tanh(g), -0.1, 0.1), {}
        u, s, vt = xp.svd(g)
        top = xp.eigenvalues(g @ g.mT + xp.eye(len(g)))[0]
        return w * (1 - h.lr * h.weight_decay) - h.lr * (u * xp.abs(s)) @ vt / top, {}


def test_a_cautious_matrix_rule_that_decays_only_its_matrices():
    check(Spectral(lr=0.1, cautious=True))


CELL = """
import optexplore as ox

def rule_with(power):
    def rule(xp, h, t, w, g):
        total = yield (abs(g) ** power).sum()
        return w - h.lr * g / total ** (1 / power), {}
    return rule

class Normalised(ox.OptimizerConfig):
    rule = rule_with(3)

@ox.register_schedule
def drop_late(step, total_steps, height=0.1, base=0.5): return height ** (step > base * total_steps)

config = Normalised(lr=0.1, schedule=ox.schedule("drop_late", warmup=2, floor=0.01))
"""


def test_a_rule_and_a_schedule_from_a_notebook_cell(monkeypatch):
    monkeypatch.setattr(SCHEDULES, "classes", dict(SCHEDULES.classes))
    exec(compile(CELL, CachingCompiler().cache(CELL), "exec"), names := {"__name__": "cell"})
    check(names["config"])


def test_users_text_stays_text():
    text = 'it\'s """{0}\n#? routes\nraise SystemExit \\'
    model = nn.Sequential()
    model.add_module(text, small_model())
    groups = [ox.Group(f"{text}.0", name=text, lr_mult=2)]
    optimizer = check(ox.Muon(lr=0.02, groups=groups), lambda: copy.deepcopy(model))
    assert optimizer.param_groups[0]["name"] == text
    with pytest.raises(ValueError, match="No parameter is in the group"):
        made(ox.SGD(groups=groups), small_model())


def test_refusals_give_the_cause(tmp_path, monkeypatch):
    class Numpy(ox.OptimizerConfig):
        def rule(xp, h, t, w, g):
            return w - np.sqrt(h.lr) * g, {}

    class Counting(ox.OptimizerConfig):
        def rule(xp, h, t, w, g):
            ARGS.ramp = t
            return w - g, {}

    class Theirs(torch.optim.SGD):
        pass

    class Halved(ox.Cosine):
        def height(self, at):
            return 0.5

    def using(LambdaLR):
        class Using(ox.OptimizerConfig):
            def rule(xp, h, t, w, g):
                return w - LambdaLR * g, {}

        return Using()

    text = "import optexplore as ox\nclass Mine(ox.SGD):\n"
    text += "  def rule(xp, h, t, w, g):\n    return w - g, {}"
    (path := tmp_path / "edited_rule.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    edited = importlib.import_module("edited_rule").Mine()
    assert "return w - g" in edited.to_code()
    path.write_text(text.replace("w - g", "w - -g") + "\n")
    exec(text, unseen := {"__name__": "unseen"})
    for cause, config in [
        ("np_sqrt is <ufunc", Numpy()),
        ("Theirs is not in torch.optim", ox.optimizer(Theirs)),
        ("changes ARGS", Counting()),
        ("Halved is a class", ox.SGD(schedule=Halved())),
        ("not a plain value", using(object())),
        ("two different things are called LambdaLR", using(0.1)),
        ("source of Mine.rule is lost, has changed", edited),
        ("source of Mine.rule is lost", unseen["Mine"]()),
    ]:
        with refuses(cause):
            config.to_code()
