import copy
import random

import numpy as np
import pytest
import torch
from helpers import BUILT_IN, refuses, weights
from hypothesis import given, strategies as st
from tasks import Awkward, X, Y, awkward_run, awkward_task
from torch import nn
from torch.nn import functional as F
from torch.utils import data

import optexplore as ox


def same(a, b):
    return torch.equal(weights(a.model), weights(b.model)) and a.history.equals(b.history)


def test_a_run_equals_a_plain_loop():
    model, loader = nn.Linear(4, 2), data.DataLoader(data.TensorDataset(X, Y), 8)
    untouched = weights(model)
    run = ox.Run(
        ox.Task(model, loader, (X, Y)), ox.SGD(lr=0.1, momentum=0.9), epochs=2, device="cpu"
    )
    run.advance()
    assert torch.equal(weights(model), untouched)
    opt, rows = torch.optim.SGD(model.parameters(), 0.1, 0.9), []
    for x, y in [*loader, *loader]:
        opt.zero_grad()
        loss, before = F.cross_entropy(model(x), y), model.weight.detach().clone()
        loss.backward()
        rows.append(
            [len(rows), loss.item(), 0.1, nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()]
        )
        opt.step()
    assert run.status == "finished" and torch.equal(weights(run.model), weights(model))
    np.testing.assert_allclose(run.history[["step", "loss", "lr", "grad_norm"]], rows, rtol=1e-6)
    truth = {
        "loss": F.cross_entropy(model(X), Y).item(),
        "accuracy": (model(X).argmax(1) == Y).float().mean().item(),
    }
    assert run.evaluate() == pytest.approx(truth)
    assert run.history.valid_loss.iloc[-1] == pytest.approx(truth["loss"])
    ratio = ((model.weight - before).norm() / before.norm()).item()
    assert run.layers.set_index("layer").update_ratio["weight"] == pytest.approx(ratio)


def test_accumulation_equals_a_larger_batch():
    def end(batch_size, accumulate):
        task = ox.Task(
            lambda: nn.Linear(4, 2).double(),
            (X[:38].numpy(), Y[:38].numpy()),
            batch_size=batch_size,
        )
        return weights(
            ox.Run(task, "adam", epochs=3, accumulate=accumulate, device="cpu").advance().model
        )

    torch.testing.assert_close(end(4, 4), end(16, 1))


def test_dict_batches_and_metrics():
    rows = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
    task = ox.Task(
        lambda: nn.Linear(4, 2),
        rows,
        rows,
        batch_size=16,
        loss_fn=lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]),
        metrics={"ones": lambda model, batch: batch["y"].float().mean()},
    )
    run = ox.Run(task, ox.Adam(lr=0.1), 40).advance()
    assert run.evaluate()["loss"] < 0.3
    assert run.history.valid_ones.iloc[-1] == pytest.approx(Y.float().mean().item())
    with refuses("loss_fn"):
        ox.Run(ox.Task(nn.Linear(4, 2), rows), "sgd").advance()


@pytest.mark.parametrize("name", [*BUILT_IN, torch.optim.LBFGS])
def test_a_fork_replays_bit_for_bit(name):
    run = awkward_run(ox.optimizer(name, lr=0.01), 20).advance(6).set(clip_norm=0.5).advance(6)
    run.timeline.snapshot()
    run.advance()
    for at in (0, 6, 9, 13, 20):
        fork = run.fork(at=at)
        assert fork.step == len(fork.history) == at and same(fork.advance(), run)


actions = st.lists(
    st.one_of(
        st.tuples(st.just("advance"), st.integers(0, 9)),
        st.tuples(st.just("set"), st.floats(1e-3, 0.1)),
        st.tuples(st.sampled_from(["fork", "rewind"]), st.floats(0, 1)),
        st.tuples(
            st.sampled_from(["switch", "snapshot", "reload", "evaluate", "extend"]), st.none()
        ),
    ),
    max_size=10,
)


@given(actions)
def test_any_sequence_of_actions_equals_its_script(tmp_path, actions):
    run = awkward_run(steps=24)
    for action, value in actions:
        if action == "advance":
            run.advance(value)
        elif action == "set":
            run.set(lr=value)
        elif action in ("fork", "rewind"):
            run = run.fork(
                at=int(value * run.step), **({"weight_decay": 0.5} if action == "fork" else {})
            )
        elif action == "switch":
            run = run.fork(optimizer=ox.ScheduleFreeAdamW(schedule=ox.Plateau(patience=0)))
        elif action == "reload":
            run.save(tmp_path / "run")
            run = ox.Run.load(tmp_path / "run", awkward_task(), device="cpu")
        elif action == "extend":
            run.extend(3)
        else:
            run.evaluate() if action == "evaluate" else run.timeline.snapshot()
    script = (
        run.advance()
        .to_script()
        .replace('raise NotImplementedError("Return your ox.Task here.")', "return mine")
    )
    exec(script, scope := {"mine": awkward_task()})
    assert torch.equal(weights(scope["run"].model), weights(run.model))
    assert ox.diff(scope["run"], run).first_step is None


def test_a_changed_fork_follows_its_own_course():
    run = awkward_run(ox.AdamW(lr=0.01)).advance(20).set(lr=0.5).advance()
    before = copy.deepcopy((weights(run.model), run.history))
    fork = run.fork(at=10, lr=0.02).advance()
    assert fork.history.lr.tolist() == [0.01] * 10 + [0.02] * 30
    assert ox.diff(run, fork).first_step == 10 and not ox.diff(run, fork).rounding
    other = run.fork(at=10, optimizer=ox.SGD(lr=0.39, schedule="linear")).advance()
    assert other.config.name == "sgd" and other.history.lr[10] == pytest.approx(0.29)
    assert torch.equal(weights(run.model), before[0]) and run.history.equals(before[1])


def test_extending_holds_the_schedules_last_value():
    run = awkward_run(ox.SGD(lr=0.1, schedule=ox.Linear(floor=0.01)), 10).advance(999).extend(5)
    assert (run.step, run.status) == (10, "ready")
    assert run.advance().history.lr[9:].tolist() == [0.01] * 6 and same(
        run.fork(at=2).advance(), run
    )


def test_runs_ignore_and_keep_the_callers_random_state(tmp_path):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    alone = [awkward_run(seed=seed).advance() for seed in (0, 1)]
    torch.manual_seed(5), random.seed(5), np.random.seed(5)
    before, together = states(), [awkward_run(seed=seed) for seed in (0, 1)]
    for _ in range(8):
        for run in together:
            run.advance(5).evaluate()
            run.model.eval()
    together[0].fork(at=3).save(tmp_path / "run")
    assert states() == before and all(map(same, alone, together)) and not same(*alone)


@pytest.mark.parametrize(
    "criterion",
    [F.cross_entropy, lambda out, y: F.binary_cross_entropy(out[:, 0].sigmoid(), y.float())],
)
def test_divergence_leaves_the_last_good_state(criterion):
    run = ox.Run(
        awkward_task(criterion=criterion), ox.SGD(lr=0.01, weight_decay=1), 200, device="cpu"
    )
    run.advance(10).set(lr=1e12).advance()
    assert run.status == "diverged" and 10 <= run.step == len(run.history) == run.diverged_at - 1
    assert (
        all(p.isfinite().all() for p in run.model.parameters())
        and np.isfinite(run.history.loss).all()
    )
    assert same(run.fork(at=5).advance(), run) and run.advance().status == "diverged"
    assert run.fork(at=10, lr=0.01).advance().status == "finished"


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (KeyboardInterrupt, KeyboardInterrupt),
        (KeyError, KeyError),
        (torch.OutOfMemoryError, ox.OptexploreError),
    ],
)
def test_a_step_that_is_cut_short_leaves_the_run_resumable(error, raised):
    calls = iter(range(10**6))

    def criterion(outputs, targets):  # by now BatchNorm's statistics have moved
        if next(calls) == 11:
            raise error()
        return F.cross_entropy(outputs, targets)

    run = ox.Run(awkward_task(criterion=criterion), "adam", 30, device="cpu")
    with pytest.raises(raised):
        run.advance()
    assert run.step == len(run.history) == 11
    assert same(run.advance(), ox.Run(run.task, "adam", 30, device="cpu").advance())


@pytest.mark.parametrize("budget", [0, 0.01])
def test_snapshots_stay_within_their_budget(budget):
    run = awkward_run(steps=100, snapshot_mb=budget)
    for _ in range(50):
        run.advance(2).timeline.snapshot()
    assert sum(snapshot.size for snapshot in run.timeline.snapshots[1:]) <= budget * 2**20
    assert (len(run.timeline.snapshots) > 3) == bool(budget) and same(
        run.fork(at=71).advance(), run
    )


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(X[:40], Y, strict=False)


def test_a_stream_trains_and_states_its_limit():
    train = Stream()
    with pytest.warns(UserWarning, match="cannot be rewound"):
        run = ox.Run(ox.Task(Awkward, train, batch_size=8), ox.Adam(lr=0.05), 60).advance()
    assert run.history.loss[-10:].mean() < run.history.loss[:5].mean()
    with refuses("cannot be rewound"):
        run.fork(at=3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_autocast_trains_and_replays(precision):
    run, exact = awkward_run(precision=precision).advance(), awkward_run().advance()
    assert same(run.fork(at=17).advance(), run) and not same(run, exact)
    assert run.evaluate()["loss"] == pytest.approx(exact.evaluate()["loss"], rel=0.2)


def test_deterministic_is_for_that_run_alone():
    seen = []
    task = awkward_task(
        criterion=lambda *a: (
            seen.append(torch.are_deterministic_algorithms_enabled()) or F.cross_entropy(*a)
        )
    )
    run = ox.Run(task, "sgd", 2, deterministic=True).advance()
    assert all(seen) and run.environment["deterministic_algorithms"]
    assert not torch.are_deterministic_algorithms_enabled()


def test_diff_tells_rounding_from_a_real_change():
    fused, plain = (
        ox.Run("digits-mlp", ox.AdamW(fused=f), 150, device="cpu").advance() for f in (True, False)
    )
    rounding = ox.diff(fused, plain)
    assert rounding.rounding and rounding.config == {"fused": (True, False)}
    gaps = rounding.plot().data[0].y
    assert not gaps[: rounding.first_step].any() and 0 < gaps.max() < 1e-3
    seeded = ox.diff(fused, ox.Run("digits-mlp", "adamw", 150, seed=1, device="cpu").advance(5))
    assert (seeded.first_step, seeded.rounding, seeded.environment) == (0, False, {"seed": (0, 1)})


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_step_on_the_meta_device_reads_nothing_back(name):
    """On `meta`, `.item()` raises, and so does mixing with a CPU tensor."""
    task = ox.Task(Awkward, (X, Y), (X, Y), batch_size=8)
    run = ox.Run(
        task, ox.optimizer(name, clip_norm=1, clip_value=1), 3, device="meta", accumulate=2
    )
    assert run.advance().status == "finished" and next(run.model.parameters()).is_meta


def test_lazy_layers():
    run = ox.Run(ox.Task(lambda: nn.LazyLinear(2), (X, Y)), "adamw", 10, device="cpu").advance()
    assert same(run.fork(at=4).advance(), run)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ox.task("digit-mlp"), "Did you mean 'digits-mlp'"),
        (lambda: ox.task("spirals", hiden=3), "Did you mean 'hidden'"),
        (lambda: ox.Task(Awkward, (X, Y[:3])), "different lengths"),
        (lambda: ox.Task(Awkward, (X[:0], Y[:0])), "no examples"),
        (lambda: ox.Task(Awkward, (row for row in X)), "generator"),
        (lambda: ox.Task(Awkward, (["a"], ["b"])), "not numbers"),
        (lambda: ox.Task("resnet", (X, Y)), "callable"),
        (lambda: ox.Run(Awkward(), "sgd"), r"ox\.Task"),
        (lambda: ox.Run(ox.Task(Awkward, (X, Y))).evaluate(), "no validation"),
        (lambda: awkward_run(steps=0), "steps=0"),
        (lambda: awkward_run(epochs=1), "not both"),
        (lambda: awkward_run(device="gpu"), "device='gpu'"),
        (lambda: awkward_run(device="cuda:99"), "not available"),
        (lambda: awkward_run().fork(at=1), "later than"),
        (lambda: awkward_run().advance(-1), "at least 0"),
        (lambda: awkward_run().set(learning_rate=1), "Did you mean 'lr'"),
    ],
)
def test_bad_input_is_named(make, message):
    with refuses(message):
        make()


def test_a_chain_of_forks_does_no_more_copying_as_it_grows(monkeypatch):
    real, copies = copy._deepcopy_dispatch[dict], []
    monkeypatch.setitem(copy._deepcopy_dispatch, dict, lambda *a: copies.append(1) or real(*a))
    run, counts = ox.Run("spirals", "adam", 99, device="cpu").advance(1), []
    for index in range(40):
        copies.clear()
        run = run.fork(lr=0.001 + index / 1e5)
        counts.append(len(copies))
        run.advance(1)
    assert counts[-1] == counts[2] > 0 and len(run.optimizer.edits) == 40
