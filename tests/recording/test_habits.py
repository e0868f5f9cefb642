"""Whatever a loop's habits, its replay is the loop, and so is a fork."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings, strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import optexplore as ox
from recording import habits
from recording.habits import HABITS, STEPS, Annealed, Centred, descend
from recording.loops import X, Y, adam, batches, bits, check_against_the_script, loss_fn, mlp

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning:optexplore"),
    pytest.mark.usefixtures("many_snapshots"),
]


@pytest.mark.parametrize("name", HABITS)
def test_each_habit(tmp_path, name):
    past, run = check_against_the_script(HABITS[name], tmp_path)
    assert (
        past.steps == STEPS
        and past.events.empty
        and not run.fork(at=0, lr_scale=2).advance(3).frozen
    )
    assert past.facts.keys() <= {"state_restarted"} and (past.history.grad_norm != 0).all()


def composed(has, optimizer, seed, k):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    model, teacher, rate = Annealed(), mlp().eval(), 0.03 * k
    model.cell = nn.GRUCell(6, 6)
    average, params = copy.deepcopy(model.net), list(model.parameters())
    parts = [params[:2], params[2:]] if "two optimizers" in has else [params]
    opts = [optimizer(part, rate) for part in parts] if optimizer else []
    scaler = torch.amp.GradScaler(
        "cpu", 2.0**17, growth_interval=2, enabled="scaler" in has and bool(opts)
    )
    loader = data.DataLoader(data.TensorDataset(X, Y), 16, shuffle=True)
    drawn = itertools.chain(*[loader] * 5) if "loader" in has else batches(99)
    ahead, state = next(drawn), torch.zeros(16, 6)
    model.net[0].requires_grad_("thawing" not in has or len(opts) > 1)
    for step in range(8):
        now = rate * (min(1, (step + 1) / 4) if "warmup" in has else 1)
        for opt in opts:
            opt.param_groups[0]["lr"] = now
        if step == 3:
            model.net[0].requires_grad_(True)
        if "attributes" in has:
            model.temperature += 0.1
        for _ in range(count := 1 + ("accumulation" in has)):
            x, y = ahead if "prefetching" in has else next(drawn)
            if "mixup" in has:
                x = (share := np.random.beta(2, 2)) * x + (1 - share) * x[torch.randperm(16)]
            x = state = model.cell(x, state.detach() if "recurrence" in has else None)
            with torch.autocast("cpu", torch.float16, enabled="autocast" in has):
                out = (
                    checkpoint(model.net, x, use_reentrant=False)
                    if "checkpoint" in has
                    else model(x)
                )
                loss = F.cross_entropy(out, y)
                if "teacher" in has:
                    with torch.no_grad():
                        target = teacher(x) + average(x)
                    loss = loss + F.mse_loss(out, target)
            ahead = next(drawn) if "prefetching" in has else None
            scaler.scale(loss / count).backward()
        if "clipping" in has:
            for opt in opts:
                scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(params, 0.3)
        for opt in opts:
            scaler.step(opt)
        scaler.update()
        with torch.no_grad():
            for param in (p for p in params if p.grad is not None and not opts):
                param -= now * param.grad
            for mean, param in zip(average.parameters(), model.net.parameters(), strict=True):
                mean.lerp_(param, 0.3)
            if "validation" in has and step % 3 == 2:
                F.cross_entropy(model.eval()(-X), Y).item()
                model.train()
        model.zero_grad()
    return [model]


OPTIONAL = "prefetching accumulation clipping warmup mixup autocast scaler checkpoint thawing"
OPTIONAL = [*OPTIONAL.split(), "attributes", "recurrence", "teacher", "validation", "loader"]


@settings(max_examples=25, phases=[Phase.generate])
@given(
    st.lists(st.booleans(), min_size=15, max_size=15),
    st.sampled_from([torch.optim.AdamW, torch.optim.SGD, Centred, None]),
    st.integers(0, 99),
)
def test_habits_in_any_mixture(tmp_path_factory, flags, optimizer, seed):
    has = set(itertools.compress([*OPTIONAL, "two optimizers"], flags))
    has -= {"thawing"} if optimizer is Centred else set()  # which needs every gradient
    folder = tmp_path_factory.mktemp("mixture")
    past, _ = check_against_the_script(lambda k: composed(has, optimizer, seed, k), folder, [4])
    assert past.steps == 8
    assert "validation" not in has or past.history.valid_loss.count() == 2


def replayed(name, folder, k=1.0):
    with ox.record(folder=folder):
        HABITS[name](k)
    return ox.load_recording(folder).replay()


def test_validation_is_the_scripts_own_for_forks_too(tmp_path):
    run = replayed("epochs_of_a_loader_with_validation", tmp_path)
    assert run.history.valid_loss.dropna().tolist() == pytest.approx(habits.VALIDATIONS)
    assert run.evaluate()["loss"] == pytest.approx(habits.VALIDATIONS[-1])
    fork = run.fork(at=0, lr_scale=0.25).advance()
    HABITS["epochs_of_a_loader_with_validation"](0.25)
    assert fork.history.valid_loss.dropna().tolist() == pytest.approx(habits.VALIDATIONS)


LOSSES = {
    "negated in Python": (lambda fit: -fit.mean(), lambda fit: -fit.sum().item()),
    "divided in Python": (lambda fit: -fit.sum() / len(fit), lambda fit: -fit.sum().item()),
    "with a penalty": (
        lambda fit: -fit.mean() + 0 * fit[0],
        lambda fit: -fit.mean().item() * len(fit),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("rows", [None, slice(40)], ids=["batches", "one graph"])
def test_a_validation_that_python_finishes(tmp_path, name, rows):
    def fit(part):
        scores = model(X)[part] if rows else model(X[part])
        return scores.log_softmax(1).gather(1, Y[part, None])[:, 0]

    (train, validate), opt = LOSSES[name], adam(model := mlp().eval())
    with ox.record(folder=tmp_path):
        for step in range(4):
            descend(opt, train(fit(rows or slice(10 * step, 10 * step + 10))))
        with torch.no_grad():
            parts = [slice(40, 64)] if rows else [slice(40, 56), slice(56, 64)]
            truth = sum(validate(fit(part)) for part in parts) / 24
    found = ox.load_recording(tmp_path).history.valid_loss[3]
    assert found == pytest.approx(truth)


def test_the_first_step_stands_after_the_initialisation(tmp_path):
    with ox.record(folder=tmp_path):
        (model := mlp())(X)
        nn.init.normal_(model[0].weight)
        model[3].weight.data.mul_(2)
        start = bits(model)
        habits.simply(model, adam(model))
    run = ox.load_recording(tmp_path).replay().fork(at=0)
    assert bits(run.model) == start and run.config.lr == 0.01


def test_each_loss_of_a_gan_has_its_curve(tmp_path):
    history = replayed("gan_with_a_gradient_penalty", tmp_path).history
    assert history.loss.count() == 12 and history.loss_2.dropna().index.tolist() == [0, 3, 6, 9]


def test_skip_drop_and_another_optimizer_are_what_the_loop_would_do(tmp_path):
    def script(skipped=(), dropped=(), make=adam):
        torch.manual_seed(0)
        opt = make(model := mlp().eval())
        numbered = data.TensorDataset(X, Y, torch.arange(len(X)))
        for step, (x, y, rows) in enumerate(data.DataLoader(numbered, 8, shuffle=True)):
            kept = [at for at, row in enumerate(rows.tolist()) if row not in dropped]
            if step not in skipped:
                descend(opt, loss_fn(model, (x[kept], y[kept]) if dropped else (x, y)))
        return bits(model)

    with ox.record(folder=tmp_path):
        script()
    run = ox.load_recording(tmp_path).replay()
    assert bits(run.fork(at=0, skip=[2, 5]).advance().model) == script(skipped=[2, 5])
    assert bits(run.fork(at=0, drop=[3, 40]).advance().model) == script(dropped=[3, 40])
    plain = script(make=lambda model: torch.optim.SGD(model.parameters(), 0.1))
    assert bits(run.fork(at=0, optimizer=ox.SGD(lr=0.1)).advance().model) == plain
    assert run.fork(lr=0.3).config.lr == 0.3


@pytest.mark.parametrize(
    "name", ["gan_with_a_gradient_penalty", "momentum_by_hand", "recurrent_state"]
)
def test_a_replay_is_a_whole_run(tmp_path, name):
    run = replayed(name, tmp_path / "a")
    assert np.isfinite(ox.landscape(run, size=3, path=True).paths.loss).all()
    assert np.isfinite(ox.sharpness(run).values[0]) and repr(run.inspect(5))
    assert ox.lr_find(run.fork(at=0), seeds=1, steps=20).losses.shape == (1, 20)
    fork = run.fork(at=3, lr_scale=0.5, skip=[4]).advance()
    fork.save(tmp_path / "saved")
    exec(fork.to_script(), names := {})
    assert (
        bits(ox.Run.load(tmp_path / "saved").model) == bits(fork.model) == bits(names["run"].model)
    )
    replayed(name, tmp_path / "b", 0.5)
    found = ox.diff(*(ox.load_recording(tmp_path / each) for each in "ab"))
    assert found.first_step == 0 and "lr (0." in found.reason


def test_sharpness_is_that_of_the_scripts_loss(tmp_path):
    weights = torch.ones(6, requires_grad=True)
    with ox.record(folder=tmp_path):
        opt = torch.optim.SGD([weights], 0.01)
        for _ in range(4):
            descend(opt, (X @ weights - Y).square().mean())
    largest = torch.linalg.eigvalsh(2 * X.T @ X / len(X))[-1].item()
    assert ox.sharpness(ox.load_recording(tmp_path).replay()).values[0] == pytest.approx(
        largest, rel=1e-2
    )


@pytest.mark.filterwarnings("default")
def test_a_fork_says_what_an_environment_froze(tmp_path):
    opt, position = adam(policy := mlp()), 0.0
    with ox.record(folder=tmp_path):
        for _ in range(6):
            choice = torch.distributions.Categorical(logits=policy(torch.full([6], position)))
            action = choice.sample()
            position += action.item() - 0.4
            descend(opt, choice.log_prob(action) * abs(position))
    run = ox.load_recording(tmp_path).replay()
    assert run.exact and not run.fork(at=0).advance().frozen
    with pytest.warns(match=r"test_habits.py:\d+.*frozen"):
        assert run.fork(at=0, lr_scale=0.5).advance().frozen


@pytest.mark.parametrize(
    ("backend", "what"),
    [
        ("aot_eager", "module"),
        ("aot_eager", "loss"),
        pytest.param("inductor", "module", marks=pytest.mark.slow),
    ],
)
def test_compiled_code_is_compiled_alike(tmp_path, backend, what):
    def script(k):
        torch.manual_seed(0)
        opt = torch.optim.Adam((model := mlp()).parameters(), 0.01 * k)
        fast = torch.compile(model if what == "module" else loss_fn, backend=backend)
        for batch in batches(6):
            descend(opt, loss_fn(fast, batch) if what == "module" else fast(model, batch))
        return [model]

    check_against_the_script(script, tmp_path, [4])
