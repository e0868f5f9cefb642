"""`to_script(plain=True)`: programs that are run without optexplore, and set beside their runs."""

import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from helpers import refuses, run_alone
from tasks import Augmented, Awkward, X, Y, awkward_run
from torch import nn

import optexplore as ox


def check(run, rtol=1e-5, **filled_in):
    """The program gets the run's losses and weights, once just those functions are filled in."""
    script = run.to_script(plain=True, data="load_data" not in filled_in and not run.task.recipe)
    assert script.count("# FILL IN") == len(filled_in)
    names = run_alone(script)
    names.update(filled_in)
    with torch.random.fork_rng():
        model, losses = names["train"]()
    np.testing.assert_allclose(losses, run.history.loss, rtol=rtol)
    torch.testing.assert_close(model.state_dict(), run.model.state_dict(), rtol=rtol, atol=rtol)
    with run.optimizer.averaged():
        averages = getattr(model, "averaged_weights", model.state_dict())
        for name, param in run.model.named_parameters():
            torch.testing.assert_close(averages.get(name, param), param, rtol=rtol, atol=rtol)
    return script


def layers():
    """A bias before BatchNorm would have only rounding for a gradient, and Adagrad follows that."""
    return nn.Sequential(
        nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 2)
    )


def run_of(config="adam", task=None, **options):
    task = task or ox.Task(layers, (X, Y), valid=(X, Y), batch_size=7)
    return ox.Run(task, config, 14, seed=3, device="cpu", eval_every=4, **options)


@pytest.mark.parametrize(
    "name", ["sgd", "adamw", "muon", "schedulefree", torch.optim.ASGD], ids=str
)
def test_groups_a_schedule_clipping_and_edits(name):
    config = ox.optimizer(
        name,
        lr=0.05,
        weight_decay=0.1,
        schedule=ox.Cosine(warmup=3),
        groups=[ox.Group("4", name="head", lr_mult=3, weight_decay=0.02)],
        decay_bias_and_norm=False,
        clip_norm=0.4,
        clip_value=0.2,
    )
    run = run_of(config, accumulate=4).advance(5).set(lr=0.02, weight_decay=0.3).advance(3)
    check(run.set(group="head", lr=0.1).set(clip_norm=0.1).advance())


def test_rprop_and_lbfgs():
    check(run_of("rprop").set(lr=0.03).advance())
    check(run_of(ox.optimizer(torch.optim.LBFGS, lr=0.1, max_iter=3)).advance(4), rtol=1e-4)


@pytest.mark.parametrize("name", ["sgd", "rmsprop", "adam"])
def test_momentum_that_is_set_later(name):
    run = run_of(ox.optimizer(name, lr=0.01)).advance(4).set(momentum=0.7).advance(4)
    check(run.set(momentum=0.0).advance(2).set(momentum=0.5).advance())


def test_other_curves_a_switch_skips_a_new_schedule_and_an_extension(tmp_path):
    curves = {"weight_decay": ox.Cosine(), "clip_norm": ox.Cosine(warmup=2)}
    config = ox.AdamW(lr=0.02, schedule="onecycle", schedules=curves, clip_norm=0.5)
    run = run_of(config).advance(4).set(skip=[5]).advance(3).fork(optimizer=ox.SGD(lr=0.1))
    run.advance(2).set(schedule=ox.Cosine()).extend(3).advance()
    script = check(run)
    run.save(tmp_path / "run")
    loaded = ox.Run.load(tmp_path / "run", run.task, device="cpu")
    assert loaded.to_script(plain=True, data=True) == script
    check(run.fork(at=6))


def test_edits_of_scheduled_options_and_of_groups_with_their_own_rules():
    groups = [ox.Group("0", name="own", optimizer=ox.Novograd(lr=0.01, weight_decay=0.1))]
    curves = {"weight_decay": ox.Linear(), "clip_norm": ox.Linear(floor=0.1)}
    options = {"groups": groups, "schedules": curves, "ema_decay": 0.7, "clip_norm": 1.0}
    run = run_of(ox.AdamW(lr=0.02, schedule="torch.OneCycleLR", **options)).set(weight_decay=0.5)
    run.advance(3).set(clip_norm=0.3, clip_value=0.05, beta2=0.8).advance(2)
    run.set(group="own", lr=0.03).advance(2).set(schedule=ox.Step(unit="epoch", step_size=1))
    check(run.advance(2).set(clip_norm=None).advance())


def test_a_cooldown():
    run = run_of(ox.Lion(lr=0.02, schedule=ox.Cosine(warmup=3))).advance(5).set(lr=0.01).advance(4)
    check(run.cooldown(at=7, steps=10).advance())


def test_the_examples_are_held_only_if_asked():
    run = run_of().advance(2)
    script = run.to_script(plain=True)
    assert "unpack" not in script and "Fill in load_data" in script
    check(run, load_data=lambda: (X, Y))
    with refuses("data=True holds only"):
        awkward_run().to_script(plain=True, data=True)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_precision(precision):
    config = ox.SGD(lr=0.1, clip_norm=0.5)
    check(run_of(config, precision=precision, accumulate=2).advance())


@pytest.mark.parametrize("name", ["spirals", "digits-mlp", "digits-cnn"])
def test_built_in_tasks_need_no_filling_in(name):
    assert "STARTING_WEIGHTS" not in check(run_of(task=name).advance(4))


def test_a_module_keeps_its_weights_names_modes_and_frozen_layers():
    name = 'it\'s """\nraise SystemExit #'
    model = nn.Sequential(OrderedDict([(name, layers()), ("last", nn.Linear(2, 1))])).double()
    model[0][0].requires_grad_(False)
    model[0][1].eval()
    options = {"criterion": nn.HuberLoss(delta=0.3), "name": name, "layer_modes": "keep"}
    task = ox.Task(model, (X, X[:, :1]), batch_size=9, **options)
    run = run_of(ox.Adam(lr=0.01, groups=[ox.Group("last", name=name)]), task, accumulate=2)
    check(run.advance(3).set(group=name, lr=0.1).advance(), rtol=1e-10)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_labels_that_do_not_count(reduction, accumulate):
    data = torch.utils.data.TensorDataset(X, Y.where(torch.arange(41) >= 10, 7))
    criterion = nn.CrossEntropyLoss(ignore_index=7, reduction=reduction)
    task = ox.Task(layers, torch.utils.data.DataLoader(data, 6), criterion=criterion)
    check(run_of(ox.SGD(lr=0.02, momentum=0.9), task, accumulate=accumulate).advance())


def test_what_cannot_be_written_is_left_to_fill_in():
    run = awkward_run(steps=12, accumulate=2).advance()
    check(run, rtol=1e-4, make_model=Awkward, load_data=Augmented)

    def hooked():
        model = layers()
        model[0].register_forward_hook(lambda module, inputs, outputs: outputs.relu())
        return model

    def loss_of(model, batch):
        return model(batch[0]).square().mean()

    task = ox.Task(hooked, (X, Y), batch_size=7, loss_fn=loss_of)
    check(run_of("sgd", task).advance(), make_model=hooked, loss_of=loss_of)
    weighted = ox.Task(layers, (X, Y), criterion=nn.CrossEntropyLoss(torch.tensor([1.0, 3.0])))
    script = run_of(task=weighted, accumulate=2).to_script(plain=True)
    assert "Fill in loss_of" in script and "Fill in shares_of" in script


def test_it_runs_as_a_file_and_notices_another_run(tmp_path, capsys):
    script = run_of().advance().to_script(plain=True, data=True)
    path = tmp_path / "train.py"
    path.write_text(f"import sys\nsys.modules['optexplore'] = None\n{script}", "utf-8")
    said = subprocess.run([sys.executable, path], capture_output=True, text=True, check=True).stdout
    assert said.startswith("14 steps") and "At step" not in said
    exec(script.replace("nn.Tanh", "nn.ReLU"), {"__name__": "__main__"})
    assert "At step 0 the loss is" in capsys.readouterr().out


def test_writing_changes_nothing():
    run, other = (run_of().advance(3).set(schedule=ox.Cosine()).advance(3) for _ in range(2))
    state = torch.get_rng_state()
    run.to_script(plain=True)
    assert torch.equal(state, torch.get_rng_state())
    assert run.advance().history.equals(other.advance().history)


def test_refusals_give_the_cause():
    stepping = ox.Task(layers, (X, Y), step_fn=lambda model, opt, batches: 0.0)
    resumed = ox.Run.from_checkpoint(run_of().task, "sgd", layers().state_dict(), step=2)
    for cause, run in {
        "cautious": run_of(ox.SGD(cautious=True)).set(momentum=0.5),
        "plateau": run_of(ox.Adam(schedule="plateau")),
        "drop at step 2": run_of().advance(2).set(drop=[1]).advance(2),
        "seed at step 0": run_of().set(seed=1),
        "step_fn": run_of(task=stepping),
        "checkpoint": resumed,
        "half-precision": run_of(task=ox.Task(layers().bfloat16(), (X, Y))),
    }.items():
        with refuses(cause):
            run.to_script(plain=True)
