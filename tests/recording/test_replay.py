"""A replay is an ordinary run, and says whether it is the recorded one."""

import collections
import copy
import pickle
import runpy
import time

import numpy as np
import pytest
import pytorch_optimizer
import torch
from helpers import refuses, settle
from torch import nn
from torch.nn import functional as F

import optexplore as ox
from optexplore import pickling
from recording.loops import X, Y, adam, alike, batches, loss_fn, mlp, recorded

TORCHS = "SGD Adam AdamW Adamax NAdam RAdam RMSprop Adagrad Adadelta ASGD Rprop Adafactor"
OPTIMIZERS = {
    name: lambda m, n=name: getattr(torch.optim, n)(m.parameters()) for name in TORCHS.split()
}
OPTIMIZERS |= {
    "nesterov": lambda m: torch.optim.SGD(m.parameters(), torch.tensor(0.1), 0.9, nesterov=True),
    "prodigy": lambda m: pytorch_optimizer.Prodigy(m.parameters()),
    "ours": lambda m: ox.Lion(
        lr=0.01, schedule="cosine", clip_norm=0.1, decay_bias_and_norm=False
    ).build(m, 20),
    "muon": lambda m: ox.Muon().build(m),
    "two-rules": lambda m: ox.AdamW(
        schedule="cosine",
        groups=[ox.Group(lambda name, p: p.ndim == 2, optimizer=ox.Lion(lr=0.01))],
    ).build(m, 20),
    "schedule-free": lambda m: ox.ScheduleFreeAdamW().build(m),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_from_any_snapshot(tmp_path, name):
    model, past = recorded(tmp_path, make=OPTIMIZERS[name], budget_gb=0.0008)
    run = past.replay(mlp(), loss_fn)
    assert len(past.index.checkpoints) > 2 and run.exact and run.checked == [range(20)]
    assert alike(run.model, model) and alike(run.fork(at=3).advance().model, model)


def test_a_fork_steers_each_of_two_rules(tmp_path):
    config = ox.AdamW(lr=0.5, groups=[ox.Group("*.weight", optimizer=ox.Muon(lr=0.25))])
    fork = recorded(tmp_path, make=config.build)[1].replay().fork(at=3, lr_scale=0.5, momentum=0.2)
    assert [fork.optimizer.get("momentum", group) for group in (0, 1)] == [0.2, 0.2]
    assert fork.optimizer.rates == [0.25, 0.125] and fork.config.groups[0].optimizer.lr == 0.125


def test_lbfgs_and_a_closures_loss(tmp_path):
    model = mlp()
    opt = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)
    with ox.record(model, opt, tmp_path) as rec:
        for batch in rec.batches(batches(4)):

            def closure(batch=batch):
                opt.zero_grad()
                (loss := loss_fn(model, batch)).backward()
                return loss

            last = opt.step(closure)
    past = ox.load_recording(tmp_path)
    assert past.history.loss[3] == last and alike(past.replay(mlp(), loss_fn).model, model)


def scheduled(folder, factor=1.0, at=0, decay=0.1):
    """The truth for a fork: the loop itself, with its rates scaled from a step on."""
    torch.manual_seed(0)
    model = mlp()
    groups = [
        {"params": model[0].parameters()},
        {"params": model[3].parameters(), "weight_decay": 0},
    ]
    opt = torch.optim.AdamW(groups, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, [0.04, 0.01], total_steps=31)
    with ox.record(model, opt, folder) as rec:
        for step, batch in enumerate(rec.batches(batches(30))):
            for group in opt.param_groups if step >= at else ():
                group["lr"] *= factor
                group["weight_decay"] = group["weight_decay"] and decay
            opt.zero_grad()
            (loss := loss_fn(model, batch)).backward()
            rec.log(loss=loss / 4)
            opt.step()
            scheduler.step()
    return model, ox.load_recording(folder)


def test_a_fork_follows_the_recorded_hyperparameters_times_its_changes(tmp_path):
    run = scheduled(tmp_path / "a")[1].replay(mlp(), loss_fn)
    fork = run.fork(at=11, lr=0.02, weight_decay=0.5).advance()
    assert run.config.lr == 0.04 and alike(fork.model, scheduled(tmp_path / "b", 0.5, 11, 0.5)[0])
    assert alike(fork.fork(at=15).advance().model, fork.model) and fork.exact
    script = fork.to_script().replace(
        'raise NotImplementedError("Return that run here.")', "return given"
    )
    exec(script, names := {"given": run})
    assert alike(names["run"].model, fork.model)
    other = run.fork(at=20, optimizer=ox.SGD(lr=0.1)).advance()
    assert other.history.lr[20:].eq(0.1).all() and ox.diff(run, other).first_step == 20


def test_going_on_past_the_recording(tmp_path):
    past = scheduled(tmp_path)[1]
    run = past.replay(mlp(), loss_fn)
    with refuses("train="):
        run.extend(5)
    onward = run.fork(train=(X, Y)).extend(10).advance()
    told = past.replay(mlp(), loss_fn, train=(X, Y), valid=(X, Y)).extend(10).advance()
    assert (
        onward.step == 40 and alike(onward.model, told.model) and not alike(onward.model, run.model)
    )
    assert onward.history.lr[29:].nunique() == 1 and told.history.valid_loss.notna().any()
    assert alike(onward.fork(at=25).advance().model, onward.model)
    assert told.config.schedule == run.config.schedule is not None


def test_a_replay_of_calls_goes_on_and_can_be_sent_to_another_process(tmp_path):
    model, past = scheduled(tmp_path)
    run = past.replay(train=(X, Y))
    assert run.config.schedule == past.replay().config.schedule is not None
    sent = pickle.loads(pickling.dumps(run.fork(at=11)))
    assert sent.step == 11 and alike(sent.advance().model, model)
    assert alike(sent.extend(3).advance().model, run.extend(3).advance().model)
    assert not alike(run.model, model)
    for changes in ({"schedule": "plateau"}, {"optimizer": ox.SGD(schedule="plateau")}):
        with refuses("plateau schedule needs epochs"):
            run.fork(at=3, **changes)


def test_a_file_name_with_a_space_is_not_taken_for_a_sentence(tmp_path):
    lines = ["for batch in batches(6):", "    opt.zero_grad()", "    loss = loss_fn(model, batch)"]
    lines += ["    if loss < 5:", "        loss.backward()", "    opt.step()"]
    (script := tmp_path / "my loop.py").write_text("\n".join(lines))
    opt = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    with ox.record(folder=tmp_path / "run"):
        runpy.run_path(str(script), {**globals(), "model": model, "opt": opt})
    with pytest.warns(match="my loop.py:4"):
        fork = ox.load_recording(tmp_path / "run").replay().fork(at=0, lr_scale=5000).advance()
    assert len(fork.frozen) == 1 and fork.frozen[0].startswith("The script reads a value")


def test_what_was_not_stated_is_found(tmp_path):
    def clamp(step, model, opt):
        if step == 13:
            model[3].bias.data.add_(0.1)

    _, past = recorded(tmp_path, before=clamp)
    with pytest.warns(match=r"first differs at step 13.*off by \d.*step_fn"):
        run = past.replay(mlp(), loss_fn)
    assert not run.exact and not run.fork().exact and run.history.loss.equals(past.history.loss)
    with refuses(r"0.weight is \[8, 6\] here, and was \[16, 6\]"):
        past.replay(nn.Sequential(nn.Linear(6, 8)), loss_fn)
    with refuses("original model"):
        past.replay(model := mlp(), lambda _, batch: loss_fn(model, batch))


def test_a_tiny_difference_is_no_rounding_if_the_replay_repeats_itself(tmp_path):
    def nudge(step, model, opt):
        if step == 13:
            model[3].bias.detach().numpy()[0] += 1e-5

    past = recorded(tmp_path, before=nudge, budget_gb=0.0008)[1]
    with pytest.warns(match=r"first differs at step 13.*off by \d.\de-0[6-9]"):
        run = past.replay(mlp(), loss_fn)
    assert not run.exact and run.tolerance == 0 and run.checked[0] == range(14)


def test_a_script_that_got_over_a_nan_has_not_diverged(tmp_path):
    def loss(model, batch):
        return loss_fn(model, batch) + batch[2]

    data = [(x, y, torch.tensor(0.0)) for x, y in batches(12)]
    data[5][2].fill_(torch.nan)  # which does not reach the gradient
    model, past = recorded(tmp_path, loss=loss, data=data)
    for run in past.replay(), past.replay(mlp(), loss):
        assert run.exact and run.status == "finished" and alike(run.model, model)
        assert run.history.loss.isna().tolist() == [step == 5 for step in range(12)]


def test_a_step_fn_gets_each_batchs_random_state(tmp_path):
    def step_fn(model, opt, batches):
        for batch in batches:
            (loss := loss_fn(model, batch)).backward()
        opt.step()
        opt.zero_grad()
        return loss

    model = mlp()
    opt = adam(model)
    with ox.record(model, opt, tmp_path) as rec:
        drawn = rec.batches(batches(30))
        for _ in range(10):
            step_fn(model, opt, (next(drawn) for _ in range(3)))
    run = ox.load_recording(tmp_path).replay(mlp(), step_fn=step_fn)
    assert run.exact and alike(run.model, model)


@pytest.mark.parametrize("habit", ["skips some", "draws ahead", "leftover"])
def test_other_habits(tmp_path, habit):
    model = mlp()
    opt = adam(model)
    with ox.record(model, opt, tmp_path) as rec:
        drawn = rec.batches(batches(99))
        for step in range(10):
            if habit == "skips some" and step % 4 == 3:
                next(drawn)
            some = (next(drawn) for _ in range(1 if habit == "leftover" and step == 4 else 2))
            for batch in list(some) if habit == "draws ahead" else some:
                (loss_fn(model, batch) / 2).backward()
            opt.step()
            opt.zero_grad()
    run = ox.load_recording(tmp_path).replay(
        mlp(), loss_fn, accumulate=2 if habit == "leftover" else None
    )
    assert run.exact and alike(run.model, model)


def test_modes_thawing_wrappers_and_batches_that_are_changed_in_place(tmp_path):
    Pair = collections.namedtuple("Pair", "x y")

    def before(step, model, opt):
        model.train(step % 5 != 2)
        model.module[0].requires_grad_(step > 6)
        if step == 12:
            opt.load_state_dict(copy.deepcopy(opt.state_dict()) | {"state": {}})

    def loss(model, batch):
        return loss_fn(model, (batch["pair"].x.mul_(2), batch.get("pair").y))

    steps = [collections.UserDict(pair=Pair(x.double(), y), text=["a"]) for x, y in batches(20)]
    wrapped = nn.DataParallel(nn.Sequential(*mlp(), nn.BatchNorm1d(2)).double())
    model, past = recorded(tmp_path, model=wrapped, before=before, loss=loss, data=steps, every=2)
    run = past.replay(nn.Sequential(*mlp(), nn.BatchNorm1d(2)), loss)
    assert run.exact and alike(run.model, model.module) and past.facts == {"state_restarted": [12]}
    assert alike(run.fork(at=1).advance().model, model.module)


def test_a_new_group_begins_another_description(tmp_path):
    def before(step, model, opt):
        if step == 8:
            opt.add_param_group({"params": model[0].parameters(), "lr": 0.001})
        model.zero_grad()

    model, past = recorded(tmp_path, make=lambda model: adam(model[3]), before=before)
    late, early = past.replay(mlp(), loss_fn), past.replay(mlp(), loss_fn, at=5)
    assert late.exact and alike(late.model, model) and late.earliest == 8
    assert early.exact and (early.step, early.steps) == (5, 8) and early.advance().exact


def test_a_large_frozen_base_comes_from_the_model(tmp_path):
    base = nn.Sequential(nn.Linear(6, 9000), nn.Linear(9000, 6)).requires_grad_(False)
    model, past = recorded(tmp_path, model=nn.Sequential(base, mlp()), budget_gb=0.001)
    run = past.replay(nn.Sequential(base, mlp()), loss_fn)
    assert run.exact and alike(run.fork(at=2).advance().model, model)
    base[0].weight.mul_(2)
    with refuses("frozen weights"):
        past.replay(nn.Sequential(base, mlp()), loss_fn)


def test_a_script_that_diverged_gives_a_diverged_run(tmp_path):
    steps = list(batches(20))
    steps[11][0][3, 2] = torch.nan
    run = recorded(tmp_path, data=steps)[1].replay(mlp(), loss_fn)
    assert run.exact and (run.status, run.diverged_at, run.step) == ("diverged", 11, 10)
    assert run.fork(at=4).advance().diverged_at == 11


def test_with_no_time_to_check_only_the_last_steps_are(tmp_path):
    model, past = recorded(tmp_path, budget_gb=0.0008)
    run = past.replay(mlp(), loss_fn, seconds=0)
    assert run.checked == [past.index.checkpoints[-1].steps] and alike(run.model, model)
    assert np.allclose(run.history.loss, past.history.loss) and run.fork(at=1).advance().exact


@pytest.mark.slow
def test_probes_and_dashboards_take_it(tmp_path, dashboard):
    model, past = scheduled(tmp_path)
    run = past.replay(mlp(), loss_fn)
    own = ox.Task(model, run.task.train, loss_fn=loss_fn)
    assert ox.sharpness(run).values[0] == pytest.approx(ox.sharpness(own).values[0], rel=1e-3)
    assert ox.sharpness(run, preconditioned=True).values[0] > 0
    assert ox.lr_find(run, seeds=1, steps=20).losses.shape == (1, 20)
    live = dashboard(run)
    assert settle(live).step == 30
    live.fork(11)
    live.set(lr=0.02)
    live.start()
    settle(live)
    live.restart()
    assert settle(live).step == 30 and len(live.branches) == 2
    scaled = run.fork(at=11, lr_scale=0.02 / run.history.lr[11]).advance()
    assert live.run.history.lr[11] == pytest.approx(0.02)
    torch.testing.assert_close(live.model.state_dict(), scaled.model.state_dict())


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_run_from_plain_state_dicts_goes_on_as_the_loop_would(tmp_path, wrapped):
    def steps(count):
        for _ in range(count):
            opt.zero_grad()
            loss_fn(model, (x, Y)).backward()
            opt.step()
            scheduler.step()

    def make():
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).double()

    x, model = X.double(), make()
    opt = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    steps(7)
    config = ox.AdamW(lr=0.05, schedule=ox.schedule("torch.ExponentialLR", gamma=0.9))
    task, weights = (
        ox.Task(make, (x, Y)),
        (nn.DataParallel(model) if wrapped else model).state_dict(),
    )
    run = ox.Run.from_checkpoint(task, config, weights, opt.state_dict(), steps=20, device="cpu")
    assert run.step == run.earliest == 7 and run.history.empty
    steps(13)
    torch.testing.assert_close(run.advance().model.state_dict(), model.state_dict())
    run.save(tmp_path / "run")
    loaded = ox.Run.load(tmp_path / "run", task, device="cpu")
    assert loaded.history.equals(run.history) and run.history.step.tolist() == list(range(7, 20))
    assert alike(loaded.fork(at=7).advance().model, run.model) and run.plot().data
    assert ox.landscape(run, size=5, path=True).paths.step.min() == 7
    with refuses("next that can is 7"):
        run.fork(at=3)
    with refuses("another model's state"):
        ox.Run.from_checkpoint(task, config, mlp().state_dict())
    with refuses("another optimizer"):
        ox.Run.from_checkpoint(task, "sgd", weights, opt.state_dict())


def test_a_constant_schedule_replaces_the_scripts(tmp_path):
    def halve(step, model, opt):
        opt.param_groups[0]["lr"] = 0.01 * 0.5**step

    run = recorded(tmp_path, 8, before=halve)[1].replay()
    assert run.fork(4, schedule="constant").advance().history.lr[3:].tolist() == [
        0.00125,
        *[0.01] * 4,
    ]


def test_the_validation_loss_is_the_main_term_if_the_terms_are_not_added(tmp_path):
    model = nn.Linear(6, 2)
    opt = adam(model)

    def terms(x, y):
        scores = model(x)
        return F.cross_entropy(scores, y), scores.square().mean()

    with ox.record(folder=tmp_path):
        for _ in range(4):
            opt.zero_grad()
            main, penalty = terms(X[:32], Y[:32])
            (main + 0.01 * penalty).backward()
            opt.step()
            with torch.no_grad():
                held_out = terms(X[32:], Y[32:])[0].item()
    assert ox.load_recording(tmp_path).history.valid_loss.iloc[-1] == pytest.approx(held_out)


def test_large_batches_that_share_their_memory_over_time_are_all_kept(tmp_path):
    def data():
        for step in range(12):
            if step % 3 == 2:
                time.sleep(0.6)  # so that the earlier ones are written
            yield torch.randn(8000, 6), torch.randint(2, (8000,))

    model, past = recorded(tmp_path, data=data())
    assert alike(past.replay().model, model)
