"""The optimizer under inputs that are rare, and that go wrong silently if they go wrong."""

import io

import numpy as np
import pytest
import pytorch_optimizer
import schedulefree
import torch
from helpers import loss_of, one_weight, rates_used, refuses, small_model, train, weights
from torch import nn

import optexplore as ox


def test_a_resized_weight_raises_and_does_not_reach_the_fused_kernel():
    weight = nn.Parameter(torch.ones(4))
    opt = ox.AdamW().build([weight])
    opt.backward_step(weight.sum())
    weight.data = torch.ones(1_000_000)
    with pytest.raises(RuntimeError, match="size"):
        opt.backward_step(weight.sum())


def test_a_group_that_a_scheduler_does_not_know_is_refused():
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    opt = ox.AdamW(decay_bias_and_norm=False).build(model)
    torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    model.append(nn.Linear(2, 2))
    for _ in range(2):
        with refuses("new group, 'default/no_decay'"):
            opt.zero_grad()


def test_muon_sorts_lazy_layers_as_it_would_shaped_ones():
    lazy, shaped = (ox.Muon().build(layer) for layer in (nn.LazyLinear(2), nn.Linear(3, 2)))
    assert lazy.members == shaped.members


def test_clipping_follows_a_schedule_and_live_changes():
    config, weight = ox.SGD(lr=1, clip_value=0.5, schedules={"clip_value": "linear"}), one_weight()
    opt = config.build([weight], 5)
    used = rates_used(opt, weight, 4, lambda step: step == 1 and opt.set(clip_value=0.25))
    assert used == [0.5, 0.375, 0.125, 0.0625]


def test_averaged_keeps_an_outside_optimizer_in_eval_mode():
    model = small_model()
    opt = ox.optimizer(schedulefree.AdamWScheduleFree).build(model)
    train(model, opt, 5)
    opt.eval()
    before = weights(model)
    with opt.averaged():
        pass
    assert torch.equal(weights(model), before)


@pytest.mark.parametrize("name", ["Prodigy", "PNM", "DAdaptAdam"])
def test_outside_classes_with_unusual_defaults(name, tmp_path):
    config = ox.optimizer(getattr(pytorch_optimizer, name))
    ox.save_config(config, tmp_path / "config.json")
    assert ox.load_config(tmp_path / "config.json") == config
    ours, theirs = small_model(), small_model()
    assert torch.equal(
        train(ours, config.build(ours), 3), train(theirs, config.source(theirs.parameters()), 3)
    )


def test_numpy_values_leave_a_checkpoint_that_loads_safely():
    model, file = small_model(), io.BytesIO()
    opt = ox.SGD().build([{"params": model.parameters(), "lr_mult": np.float32(2)}])
    opt.set(np.int64(0), lr=np.float64(0.1))
    opt.backward_step(loss_of(model))
    torch.save(opt.state_dict(), file)
    assert (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)["param_groups"][0]["lr"] == 0.1
    )


def test_quoted_numbers_in_groups_and_lengths_and_overrides_of_a_named_schedule(tmp_path):
    (tmp_path / "c.yaml").write_text("name: sgd\nschedule: cosine\ngroups: [{match: a, lr: 1e-2}]")
    loaded = ox.load_config(tmp_path / "c.yaml", ["schedule.total_steps=1e3"])
    assert loaded == ox.SGD(schedule=ox.Cosine(total_steps=1000), groups=[ox.Group("a", lr=0.01)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda opt: ox.Cosine(100), "by keyword"),
        (lambda opt: ox.Group("a", 2), "by keyword"),
        (lambda opt: opt.clip_grad_norm(None), "clip_norm"),
        (lambda opt: opt.observe(None), "metric=None"),
        (lambda opt: opt.add_param_group({"params": [one_weight()], "lr_mult": -2}), "lr_mult"),
    ],
)
def test_slips_are_named(call, message):
    with refuses(message):
        call(ox.SGD().build([one_weight()]))


def test_the_display_shows_live_changes():
    opt = ox.SGD().build([one_weight()])
    opt.set(clip_norm=2)
    assert "now clip_norm=2.0" in repr(opt)
