"""Groups with their own rules, against one optimizer for each group."""

import copy
import pickle

import pytest
import torch
from helpers import loss_of, refuses, small_model, train, weights

import optexplore as ox


class Polar(ox.OptimizerConfig):
    lr: float = 0.02
    momentum: float = 0.9

    def rule(xp, h, t, w, g, mean=0.0):
        mean = h.momentum * mean + g
        return w - h.lr * mean / xp.norm(mean @ mean.mT) ** 0.5, {"mean": mean}


def matrices(name, param):
    return param.ndim == 2


def mixed(own=None, match=matrices, **options):
    own = Polar() if own is None else own
    return ox.AdamW(lr=0.01, groups=[ox.Group(match, name="own", optimizer=own)], **options)


def apart(model, own, **options):
    inside = [p for p in model.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if p.ndim != 2]
    return own.replace(**options).build(inside, 8), ox.AdamW(lr=0.01, **options).build(rest, 8)


def train_apart(model, opts, steps):
    for step in steps:
        model.zero_grad()
        loss_of(model, step).backward()
        for opt in opts:
            opt.step()
    return weights(model)


@pytest.mark.parametrize("name", [*ox.optimizers(), Polar])
def test_each_rule_steps_its_group_as_it_would_alone(name):
    own, ours, theirs = ox.optimizer(name, lr=0.03), small_model(), small_model()
    options = {} if name == "rprop" else {"schedule": ox.Cosine(warmup=2)}
    opt, opts = mixed(own, **options).build(ours, 8), apart(theirs, own, **options)
    train(ours, opt, 4)
    resumed = mixed(own, ["0.weight", "3.*t"], **options).build(ours, 8)
    resumed.load_state_dict(opt.state_dict())
    ours, resumed = pickle.loads(pickle.dumps((ours, resumed)))
    torch.testing.assert_close(train(ours, resumed, 4, 4), train_apart(theirs, opts, range(8)))
    with resumed.averaged(), opts[0].averaged():
        torch.testing.assert_close(weights(ours), weights(theirs))


def test_changes_and_schedules_reach_the_rules_that_have_that_option():
    ours, theirs, decay = small_model(), small_model(), {"weight_decay": "linear"}
    opt = mixed(schedules=decay).build(ours, 8)
    own, rest = apart(theirs, Polar())[0], apart(theirs, ox.AdamW(), schedules=decay)[1]
    opt.set(lr=0.005, momentum=0.5, eps=1e-3)
    own.set(lr=0.01, momentum=0.5), rest.set(lr=0.005, beta1=0.5, eps=1e-3)
    torch.testing.assert_close(train(ours, opt, 3), train_apart(theirs, [own, rest], range(3)))
    opt.set("own", lr=0.1, momentum=0.7), own.set(lr=0.1, momentum=0.7)
    expected = train_apart(theirs, [own, rest], range(3, 6))
    torch.testing.assert_close(train(ours, opt, 3, 3), expected)
    assert (opt.get("momentum", "own"), opt.get("momentum"), opt.rates) == (0.7, 0.5, [0.005, 0.1])
    with refuses("Polar has no option 'eps'"):
        opt.set("own", eps=1)


def test_a_run_is_forked_saved_and_written_out(tmp_path):
    run = ox.Run("spirals", mixed(), steps=12).advance(4)
    run.set(lr=0.02, momentum=0.5).set(group="own", momentum=0.6).advance(4)
    assert run.config.groups[0].optimizer == Polar(lr=0.04, momentum=0.5)
    assert ox.sharpness(run).limit is None
    run.save(tmp_path / "run.oxrun")
    with refuses("'polar', which cannot be made here"):
        ox.Run.load(tmp_path / "run.oxrun")
    loaded, fork = ox.Run.load(tmp_path / "run.oxrun", optimizer=mixed()), run.fork(at=2)
    for other in (run, loaded, fork):
        assert torch.equal(weights(other.advance().model), weights(run.model))
    run, scope = run.fork(at=0, optimizer=mixed(ox.Lion()), later_edits=False).advance(), {}
    exec(ox.Run("spirals", run.config, steps=12).advance().to_script(), scope)
    assert torch.equal(weights(scope["run"].model), weights(run.model))


def test_a_sweep_gives_the_runs_losses():
    grid = {"groups.own.momentum": [0.5], "groups.own.lr": [0.01, 0.02, 0.03]}
    found = ox.sweep("spirals", mixed(), grid, steps=5).table
    alone = ox.Run("spirals", mixed(Polar(lr=0.03, momentum=0.5)), steps=5).advance()
    assert found.valid_loss.iloc[-1] == pytest.approx(alone.evaluate()["loss"], rel=1e-5)
    assert set(found.method) == {"batched"}


def test_files_hold_a_groups_optimizer_but_no_function(tmp_path):
    config = mixed(ox.Lion(lr=0.1, betas=(0.5, 0.6)), ["0.weight", "3.weight"])
    ox.save_config(config, tmp_path / "mixed.yaml")
    assert ox.load_config(tmp_path / "mixed.yaml") == config == copy.deepcopy(config)
    with refuses("chosen by a function"):
        ox.save_config(mixed(ox.Lion()), tmp_path / "mixed.yaml")


def test_what_cannot_work_is_refused():
    with refuses("clip_norm is for all groups together"):
        mixed(Polar(clip_norm=1))
    with refuses("LBFGS has no update rule"):
        mixed(torch.optim.LBFGS)
    with refuses("give both an lr"):
        mixed(ox.Adafactor())
    with refuses("takes two arguments"):
        mixed(match=lambda param: True)
    with refuses("goes in the config"):
        ox.SGD().build([{"params": small_model().parameters(), "optimizer": Polar()}])
    with refuses("saved by adamw with polar for 'own', not by adamw with lion"):
        state = mixed().build(small_model()).state_dict()
        mixed(ox.Lion()).build(small_model()).load_state_dict(state)
