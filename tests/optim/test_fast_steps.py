"""Packed and compiled steps, against each rule as it is written and against torch."""

import copy
import os
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import BUILT_IN, refuses
from hypothesis import example, given, strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import optexplore as ox
from optexplore.optim import kernels

SMALL = [(3, 5), (3, 5), (7,), (7,), (1,), (), (2, 3, 4), (4, 8), (0, 2)]
TORCHS = [name for name in BUILT_IN if type(ox.optimizer(name)).torch_class]


def weights_of(shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes]


def as_written(config, params):
    opt = config.build(params)
    opt.packer = None
    return opt


def take(opt, params, steps, resting=lambda step, index: False):
    for step in steps:
        generator = torch.Generator().manual_seed(step + 1)
        for index, param in enumerate(params):
            grad = torch.randn(param.shape, generator=generator).to(param.dtype)
            param.grad = None if resting(step, index) else grad
        before = [param.grad.clone() for param in params if param.grad is not None]
        opt.step()
        assert all(map(torch.equal, before, (p.grad for p in params if p.grad is not None)))
    return torch.cat([param.detach().flatten() for param in params])


def both_ways(config, shapes=SMALL, dtype=torch.float64, **options):
    ours, theirs = weights_of(shapes, dtype), weights_of(shapes, dtype)
    return (config.build(ours, **options), ours), (as_written(config, theirs), theirs)


@st.composite
def configs(draw):
    config = ox.optimizer(draw(st.sampled_from(BUILT_IN)), lr=draw(st.sampled_from([1e-3, 0.1])))
    for name, knob in config.knobs.items():
        values = {"bool": [True, False], "float": [0.0, 0.3, 0.9]}.get(knob.kind)
        if values and "eps" not in name and "clip" not in name and draw(st.booleans()):
            change = {name: draw(st.sampled_from(values))}
            config = config.replace(**change) if config.accepts(**change) else config
    return config


@given(configs(), st.integers(0, 99))
@example(ox.SGD(momentum=0.3, nesterov=True), 0)
def test_any_config_steps_as_its_rule_is_written(config, seed):
    def resting(step, index):
        return random.Random(f"{seed} {step} {index}").random() < 0.15

    shapes = [*SMALL, (200, 170)]
    torch.set_default_dtype(torch.float64)  # torch keeps NAdam's product in the default dtype
    try:
        ours, theirs = (take(*each, range(8), resting) for each in both_ways(config, shapes))
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("name", BUILT_IN)
def test_large_tensors_in_blocks_and_a_state_that_torch_can_read(name, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK", 10_000)
    config = ox.optimizer(name, lr=0.01)
    (ours, a), (theirs, b) = both_ways(config, [(250, 140), *SMALL], torch.float32)
    torch.testing.assert_close(take(ours, a, range(8)), take(theirs, b, range(8)))
    torch.testing.assert_close(*(opt.state_dict()["state"] for opt in (ours, theirs)))


@pytest.mark.parametrize("name", sorted(set(TORCHS) - {"adagrad"}))
def test_small_tensors_get_torchs_very_bits(name):
    options = {"sgd": {"momentum": 0.9, "weight_decay": 0.1}}.get(name, {})
    options |= {"fused": False} if name in ("adam", "adamw") else {}
    shapes = [*SMALL, (32, 16), (33, 41), *[(500, 400), (501, 401)] * (name == "sgd")]
    config, (a, b) = (
        ox.optimizer(name, **options),
        (weights_of(shapes, torch.float32) for _ in "ab"),
    )
    truth = type(config).torch_class(b, **options)
    assert torch.equal(take(config.build(a), a, range(8)), take(truth, b, range(8)))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_restored_state_repeats_the_very_bits(name):
    (opt, params), _ = both_ways(ox.optimizer(name), [*SMALL, (250, 140)], torch.float32)
    take(opt, params, range(3))
    state, saved = opt.state_dict(), copy.deepcopy(params)
    first, again = take(opt, params, range(3, 7)), opt.config.build(saved)
    again.load_state_dict(state)
    assert torch.equal(take(again, saved, range(3, 7)), first)
    held = [t for each in state["state"].values() for t in each.values() if torch.is_tensor(t)]
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in held)


def forget(opt, params):
    opt.state.pop(params[0])


def replace_a_tensor(opt, params):
    name = next(k for k, v in opt.state[params[1]].items() if getattr(v, "ndim", 0))
    opt.state[params[1]][name] = torch.full_like(params[1], 0.5)


def recount(opt, params):
    opt.state[params[2]]["step"] *= 5


def move(opt, params):
    params[0].data = params[0].data.T.clone().T * 2


def steer(opt, params):
    opt.set(lr=0.0, weight_decay=0.2, momentum=0.5)


@pytest.mark.parametrize("meddle", [forget, replace_a_tensor, recount, move, steer])
@pytest.mark.parametrize("name", ["lamb", "adan", "rmsprop", "nadam", "muon"])
def test_packs_notice_what_is_done_between_steps(name, meddle):
    ends = []
    for opt, params in both_ways(ox.optimizer(name)):
        take(opt, params, range(3))
        meddle(opt, params)
        take(opt, params, range(3, 5))
        opt.set(lr=0.01)
        ends.append(take(opt, params, range(5, 8)))
    torch.testing.assert_close(*ends)


def test_half_precision_weights_keep_float32_arithmetic():
    runs = both_ways(ox.AdaBelief(lr=0.05), [*SMALL, (250, 140)], torch.bfloat16)
    torch.testing.assert_close(*(take(*each, range(6)) for each in runs), rtol=0.02, atol=0.02)
    (opt, params), _ = runs
    assert opt.state[params[0]]["mean"].dtype == torch.float32


def swaps(xp, h, t, w, g, a=0.0, b=1.0):
    return w - h.lr * (a + b), {"a": b * w if t == 1 else b, "b": g if t == 1 else a}


def remembers_the_weights(xp, h, t, w, g, last=0.0):
    return w - h.lr * g + 0.5 * (w - xp.where(t > 1, last, w)), {"last": w}


def masks(xp, h, t, w, g, mean=0.0):
    mean = 0.9 * mean + 0.1 * g
    return w - h.lr * mean * (mean * g > 0) - 0.01 * (w > 1) + (-abs(g)) ** 2 / 9, {"mean": mean}


def grows_a_state(xp, h, t, w, g, slow=0.0):
    return (w - h.lr * g, {"slow": slow}) if t % 3 else ((w + slow) / 2, {"slow": 1 * w})


def draws(xp, h, t, w, g):
    return w - h.lr * g * random.random(), {}


def uses_torch(xp, h, t, w, g):
    return w - h.lr * torch.tanh(g) / (1 + float(g.abs().sum())) + torch.randn_like(w), {}


def reads_the_shape(xp, h, t, w, g):
    return w - h.lr * g * (3 if w.shape == (7,) else 1), {}


def scales_a_root(xp, h, t, w, g):
    return w - 2 / (3 - xp.sqrt(-2 * -abs(g)) * -xp.rms(-4 * g)) / (1e-9 * abs(w) + 1), {}


@pytest.mark.parametrize(
    "rule",
    [
        *(swaps, remembers_the_weights, masks, grows_a_state),
        *(draws, uses_torch, reads_the_shape, scales_a_root),
    ],
)
def test_awkward_rules_of_ones_own(rule, monkeypatch):
    monkeypatch.setattr(random, "random", lambda: clock.now)
    monkeypatch.setattr(torch, "randn_like", lambda w: torch.zeros_like(w) + clock.now)
    config, clock, ends = (
        type("Own", (ox.OptimizerConfig,), {"rule": rule})(),
        SimpleNamespace(),
        [],
    )
    for opt, params in both_ways(config.replace(lr=0.1)):
        for clock.now in range(7):
            end = take(opt, params, [clock.now])
        ends.append(end)
    torch.testing.assert_close(*ends)


def experts(step, index):
    return random.Random(f"{step} {index // 2}").random() < 0.5


@pytest.mark.parametrize("name", BUILT_IN)
def test_gradients_that_come_and_go_step_as_written_and_repeat_after_a_restore(name):
    config, shapes = ox.optimizer(name, lr=0.01), [(6, 4), (6,)] * 10 + [(3, 3)]
    (opt, params), (theirs, plain) = both_ways(config, shapes)
    take(opt, params, range(12), experts)
    state, saved = copy.deepcopy(opt.state_dict()), copy.deepcopy(params)
    end, again = take(opt, params, range(12, 18), experts), config.build(saved)
    again.load_state_dict(state)
    assert torch.equal(take(again, saved, range(12, 18), experts), end)
    torch.testing.assert_close(end, take(theirs, plain, range(18), experts), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["adan", "adabelief", "lamb", "schedule_free_adamw", "ademamix"])
def test_experts_get_the_bits_that_each_would_get_in_an_optimizer_of_its_own(name):
    config, shapes = ox.optimizer(name, lr=0.01), [(8, 4), (16,)] * 8
    together, apart = (weights_of(shapes, torch.float32) for _ in "ab")
    own = [config.build(apart[index : index + 2]) for index in range(0, 16, 2)]
    each = SimpleNamespace(step=lambda: [opt.step() for opt in own])
    ends = take(config.build(together), together, range(15), experts)
    assert torch.equal(ends, take(each, apart, range(15), experts))


def shares_twice(xp, h, t, w, g, seen=0.0):
    count, squares = yield 1, (2 * g * g).sum()
    sizes = yield {t % 2: abs(w).sum()}
    seen = seen + squares / count
    return w - h.lr * g / xp.sqrt(seen) / sum(sizes.values()), {"seen": seen}


def shares_a_number_or_a_sum(xp, h, t, w, g):
    total = yield (g * g).sum() if t % 2 else 3.0
    return w - h.lr * g / total, {}


def sometimes_shares_nothing(xp, h, t, w, g):
    if h.lr > 1:
        w = w / (yield (g * g).sum())
    return w - h.lr * g, {}


@pytest.mark.parametrize("rule", [shares_twice, shares_a_number_or_a_sum, sometimes_shares_nothing])
@pytest.mark.parametrize("resting", [lambda step, index: False, experts])
def test_rules_that_sum_over_the_model(rule, resting):
    config = type("Own", (ox.OptimizerConfig,), {"rule": rule})(lr=0.1)
    runs = both_ways(config, [*SMALL, (200, 170)])
    torch.testing.assert_close(*(take(*each, range(12), resting) for each in runs))


def splits(xp, h, t, w, g, a=0.0, b=0.0):
    return w - h.lr * (a - b), dict.fromkeys("ab", g + 1) if t == 1 else {"a": a + g, "b": b - g}


def test_two_parts_of_a_state_that_begin_as_one_tensor_go_their_own_ways():
    runs = both_ways(type("Own", (ox.OptimizerConfig,), {"rule": splits})(lr=0.1), [(200, 170)])
    torch.testing.assert_close(*(take(*each, range(4)) for each in runs))


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["lion", "adan", "muon", "prodigy"])
def test_gradients_that_come_and_go_leave_the_state_where_it_is(name):
    (opt, params), _ = both_ways(ox.optimizer(name), [(6, 4), (6,)] * 24)
    take(opt, params, range(2))
    means = [opt.state[param]["mean"] for param in params]
    take(opt, params, range(2, 10), experts)
    assert all(opt.state[param]["mean"] is mean for param, mean in zip(params, means, strict=True))


@pytest.mark.parametrize("name", ["lion", "adan", "adabelief", "lamb", "novograd", "muon", "radam"])
def test_many_tensors_take_no_more_arithmetic_than_a_few(name):
    counts = []
    for copies in (2, 100):
        (opt, params), _ = both_ways(ox.optimizer(name), [(6, 4), (6,)] * copies)
        take(opt, params, range(3))
        with Counting() as seen:
            opt.step()
        counts.append(seen.calls)
    assert counts[0] == counts[1]


def test_muon_in_bfloat16_is_torchs():
    a, b = (weights_of([(24, 16)] * 2, torch.float32) for _ in "ab")
    start = take(ox.SGD().build(a), a, [])
    ours = take(ox.Muon(lr=0.1, ns_dtype="bfloat16").build(a), a, range(3)) - start
    theirs = take(torch.optim.Muon(b, lr=0.1), b, range(3)) - start
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
    assert "ns_dtype" not in ox.Muon().to_dict()  # or stored trials would lose their keys
    assert ox.optimizer(ox.Muon(ns_dtype="weights").to_dict()).ns_dtype == "weights"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lion", "adan", "radam", "nadam", "rprop", "lamb"])
def test_compiled_rules_agree_and_never_compile_again(name):
    from torch._dynamo.utils import counters

    config = ox.optimizer(name, lr=0.01)
    runs = both_ways(config, [*SMALL, (250, 140)], torch.float32, compile=True)
    before, ends = counters["stats"]["unique_graphs"], []
    for opt, params in runs:
        take(opt, params, range(2))
        graphs = counters["stats"]["unique_graphs"]
        for step in range(2, 9):
            moved = {"lr": 0.01 * (step % 3), "weight_decay": 0.1 * (step % 2), "beta1": step / 10}
            opt.set(**{"eta_plus": 1 + step / 10} if name == "rprop" else moved)
            end = take(opt, params, [step])
        ends.append(end)
        assert counters["stats"]["unique_graphs"] == graphs > before
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_compiling_says_what_it_needs(tmp_path):
    code = "import torch, optexplore as ox; ox.Lion().build(torch.nn.Linear(2, 2), compile=True)"
    lacking = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=lacking, capture_output=True, text=True)
    assert "OptexploreError: compile=True needs a C++ compiler" in done.stderr
    with refuses("another library's class"):
        ox.optimizer(torch.optim.LBFGS).build(weights_of(SMALL), compile=True)
