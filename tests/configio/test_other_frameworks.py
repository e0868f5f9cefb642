"""Other frameworks' files, against those frameworks where they install."""

import json
import math

import pytest
import torch
import yaml
from torch import nn
from torch.optim import lr_scheduler

import optexplore as ox


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides, name="file.yaml"):
        text = content if isinstance(content, str) else yaml.safe_dump(content)
        (tmp_path / name).write_text(text)
        config = ox.load_config(tmp_path / name, overrides)
        ox.save_config(config, tmp_path / "ours.yaml")
        assert ox.load_config(tmp_path / "ours.yaml") == config
        return config

    return load


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 2)).double()


def train(net, step, steps):
    data = torch.randn(steps, 8, 4, generator=torch.Generator().manual_seed(1)).double()
    for batch in data:
        net.zero_grad()
        (10 * net(batch) - 3).square().mean().backward()
        step()
    return nn.utils.parameters_to_vector(net.parameters())


def rates(config, steps, **clock):
    net = model()
    opt, seen = config.build(net, total_steps=steps, **clock), []
    train(net, lambda: (seen.append(opt.param_groups[0]["lr"]), opt.step()), steps)
    return seen


ARGUMENTS = [
    {},
    {"weight_decay": 0.3, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "warmup_steps": 4},
    {"lr_scheduler_type": "cosine", "warmup_steps": 0.11, "max_grad_norm": 0},
    {"lr_scheduler_type": "constant", "warmup_steps": 5, "max_grad_norm": 0.2},
    {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 5},
    {"lr_scheduler_type": "inverse_sqrt", "warmup_steps": 0.2},
    {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
    {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": {"num_decay_steps": 6}},
    {"optim": "sgd", "optim_args": "momentum=0.9, nesterov=true", "weight_decay": 0.1},
    {"optim": "adafactor", "weight_decay": 0.1},
    {"optim": "adagrad"},
    {"optim": "rmsprop"},
]


@pytest.mark.parametrize("arguments", ARGUMENTS, ids=str)
def test_training_arguments_train_as_the_trainer_would(load, tmp_path, arguments):
    transformers = pytest.importorskip("transformers")
    arguments = {"learning_rate": 0.01, "num_train_epochs": 1, **arguments}
    theirs, ours = model(), model()
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[], **arguments)
    trainer = transformers.Trainer(theirs, args)
    trainer.create_optimizer_and_scheduler(20)

    def step():
        if args.max_grad_norm > 0:
            nn.utils.clip_grad_norm_(theirs.parameters(), args.max_grad_norm)
        trainer.optimizer.step()
        trainer.lr_scheduler.step()

    opt = load(arguments).build(ours, total_steps=20)
    torch.testing.assert_close(
        train(ours, opt.step, 20), train(theirs, step, 20), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize(
    ("file", "steps", "warmup"),
    [
        ({"warmup_ratio": 0.11}, 50, 6),
        ({"warmup_ratio": 0.11, "warmup_steps": 3}, 50, 3),
        ({"warmup_ratio": 0.1, "max_steps": 30}, 50, 3),
        ({"base_model": "m", "warmup_ratio": 0.11}, 50, 5),
        ({"base_model": "m", "warmup_steps": 1}, 50, 2),
        ({"base_model": "m", "warmup_steps": 0}, 50, 0),
        ({"base_model": "m"}, 150, 4),
        ({"base_model": "m", "max_steps": 5000}, 110, 100),
    ],
)
def test_each_familys_warm_up(load, file, steps, warmup):
    assert rates(load({"learning_rate": 0.01, **file}), steps).index(0.01) == warmup


def test_what_is_not_applied_is_said(load):
    text = "optimizer: paged_adamw_8bit\nlearning_rate: 2e-5\nloraplus_lr_ratio: 16\ndeepspeed:"
    with pytest.raises(ox.OptexploreError, match="loraplus_lr_ratio=null"):
        load(text)
    config = load(text, "loraplus_lr_ratio=null")
    assert (config.name, config.lr, config.schedule.name) == ("adamw", 2e-5, "transformers.cosine")
    notes = " ".join(config.notes)
    assert "8-bit" in notes and "deepspeed" not in notes
    old = load("optim: adamw_hf\nlearning_rate: 1e-3")
    assert old == load("optim: adamw_torch\nlearning_rate: 1e-3") and "adamw_hf" in str(old.notes)
    nested = "model_name_or_path: m\ntraining: {learning_rate: 0.5, num_train_epochs: 1}"
    assert load(nested, "training.weight_decay=0.2").weight_decay == 0.2


def test_a_trainers_own_keys_outweigh_axolotls_spelling(load):
    config = load("optimizer: adamw_torch\nper_device_train_batch_size: 4")
    assert rates(config, 4) == pytest.approx([5e-5 * left for left in (1, 0.75, 0.5, 0.25)])


def test_axolotls_muon_scales_a_wide_matrix_down(load):
    text = "optimizer: muon\nlearning_rate: 0.02\nlr_scheduler: constant\nadam_beta1: 0.5\n"
    config, rms = load(text), load(text + "optim_args: {adjust_lr: rms_norm, mu: 0.8}")
    assert (config.adamw_betas, config.weight_decay, rms.momentum) == ((0.9, 0.95), 0, 0.8)
    moves = []
    for each in (config, rms):
        layer = nn.Linear(16, 4, bias=False)
        before, layer.weight.grad = layer.weight.detach().clone(), torch.eye(4, 16)
        each.build(layer).step()
        moves.append((before - layer.weight)[0, 0].item())
    assert moves[0] / moves[1] == pytest.approx(math.sqrt(4 / 16) / (0.2 * math.sqrt(16)), 1e-3)


@pytest.mark.parametrize("block", ["optimizer", "optim"])
def test_a_number_beside_a_class_is_applied_or_refused(load, block):
    def file(outer=None, **beside):
        return {"model": {block: {"_target_": "torch.optim.SGD"}, **beside}, **(outer or {})}

    given = {"learning_rate": "3e-5", "weight_decay": 0.5, "max_grad_norm": 2}
    assert load(file(**given)) == ox.SGD(lr=3e-5, weight_decay=0.5, clip_norm=2)
    assert load(file({"lr": 0.5}, lr="${lr}", grad_clip=0)) == ox.SGD(lr=0.5)
    for vague, option in (
        (file({"lr": 0.5}), "lr"),
        (file(learning_rate=0.1, lr=0.5), "lr"),
        (file(grad_clip=0.5), "clip_norm"),
    ):
        with pytest.raises(ox.OptexploreError, match=f"'model.{block}.{option}=0.5'"):
            load(vague)
        assert load(vague, f"model.{block}.{option}=0.5") == ox.SGD(**{option: 0.5})


def test_nemos_clipping_is_the_trainers_or_megatrons(load):
    optim = {"model": {"optim": {"name": "adam"}}}
    assert load(optim | {"trainer": {"gradient_clip_val": 5}}) == ox.Adam(clip_norm=5)
    assert load(optim | {"trainer": {"gradient_clip_val": 0.0}}) == ox.Adam()
    by_value = {"gradient_clip_val": 5, "gradient_clip_algorithm": "Value"}
    assert load(optim | {"trainer": by_value}) == ox.Adam(clip_value=5)
    megatron = {"_target_": "nemo.MegatronOptimizerModule", "config": {"optimizer": "sgd"}}
    assert load({"optim": megatron}) == ox.SGD(momentum=0.9, weight_decay=0.01, clip_norm=1)


def test_a_rate_that_the_block_refers_to_needs_no_note(load):
    config = load({"optimizer": {"_target_": "torch.optim.SGD", "lr": "${lr}"}, "lr": 0.5})
    assert (config.lr, config.notes) == (0.5, ())


def test_a_callbacks_table_is_not_taken_for_a_scheduler(load):
    trainer = {"callbacks": [{"_target_": "mine.LossWeights", "schedule": {"2": 0.5}}]}
    config = load({"optimizer": {"_target_": "torch.optim.SGD"}, "trainer": trainer})
    assert config == ox.SGD() and "trainer.callbacks.0.schedule is not applied" in config.notes[0]


def torchs_rates(make, steps, every):
    opt = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.01)
    scheduler, seen = make(opt), []
    for step in range(1, steps + 1):
        seen.append(opt.param_groups[0]["lr"])
        opt.step()
        if step % every == 0:
            scheduler.step()
    return seen


HYDRA = """
defaults: [_self_]
trainer: {gradient_clip_val: 0.5, devices: "${oc.env:GPUS}"}
rate: 1e-2
model:
  _target_: project.Module
  optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: "${rate}", momentum: 0.9}
  scheduler: {_target_: torch.optim.lr_scheduler.StepLR, _partial_: true, step_size: 2, gamma: 0.5}
"""
LIGHTNING = """
trainer: {gradient_clip_val: 0.5, gradient_clip_algorithm: null}
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.01, momentum: 0.9, foreach: null, differentiable: false, fused: null}
lr_scheduler:
  class_path: StepLR
  init_args: {step_size: 2, gamma: 0.5, last_epoch: -1, verbose: deprecated}
"""
TORCHTUNE = """
optimizer: {_component_: torch.optim.SGD, lr: 1e-2, momentum: 0.9}
lr_scheduler: {_component_: torch.optim.lr_scheduler.StepLR, step_size: 2, gamma: 0.5}
clip_grad_norm: 0.5
"""
WRAPPED = """
trainer: {gradient_clip_val: 0.5}
optim:
  optimizer: {_target_: torch.optim.SGD, lr: 0.01, momentum: 0.9}
  lr_scheduler:
    interval: step
    scheduler: {_target_: torch.optim.lr_scheduler.StepLR, step_size: 2, gamma: 0.5}
"""
BESIDE = """
trainer: {gradient_clip_val: 0.5}
optim: {_target_: torch.optim.SGD, lr: 0.01, momentum: 0.9}
scheduler: {_target_: torch.optim.lr_scheduler.StepLR, step_size: 2, gamma: 0.5}
"""


@pytest.mark.parametrize(
    ("text", "every"), [(HYDRA, 3), (LIGHTNING, 3), (TORCHTUNE, 1), (WRAPPED, 1), (BESIDE, 3)]
)
def test_a_scheduler_beside_a_class_counts_as_its_framework_does(load, text, every):
    config = load(text)
    assert (config.name, config.momentum, config.clip_norm) == ("sgd", 0.9, 0.5)
    expected = torchs_rates(lambda opt: lr_scheduler.StepLR(opt, 2, 0.5), 15, every)
    assert rates(config, 15, steps_per_epoch=3) == pytest.approx(expected)


def test_torchtunes_cosine_and_quantised_adamw(load):
    config = load(
        "optimizer: {_component_: bitsandbytes.optim.PagedAdamW8bit, lr: 0.01}\n"
        "lr_scheduler:\n  num_warmup_steps: 2\n"
        "  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
    )
    assert rates(config, 6) == pytest.approx(
        [0, 0.005, 0.01, 0.0085355, 0.005, 0.0014645], abs=1e-7
    )
    assert config.name == "adamw" and "quantised" in config.notes[0]


def deepspeed(kind, **params):
    return {
        "optimizer": {"type": "Adam", "params": {"lr": 0.01}},
        "scheduler": {"type": kind, "params": {"warmup_num_steps": 4, **params}},
    }


LOG = [0, 0, 0.5, math.log(3, 4), 1]


@pytest.mark.parametrize(
    ("file", "shares"),
    [
        (deepspeed("WarmupLR"), [*LOG, 1, 1, 1]),
        (deepspeed("WarmupLR", warmup_max_lr=0.02), [2 * share for share in [*LOG, 1, 1, 1]]),
        (deepspeed("WarmupLR", warmup_type="linear"), [0, 0, 0.25, 0.5, 0.75, 1, 1, 1]),
        (deepspeed("WarmupDecayLR", total_num_steps=6), [s / 10 for s in [*LOG, 1, 0.5, 0]]),
        (deepspeed("WarmupCosineLR", total_num_steps=6, cos_min_ratio=0.2), [*LOG, 0.6, 0.2, 0.2]),
    ],
)
def test_deepspeeds_rates(load, file, shares):
    config = load(json.dumps(file), name="ds.json")
    assert rates(config, 8) == pytest.approx([0.01 * share for share in shares])
    assert (config.name, config.weight_decay, config.clip_norm) == ("adamw", 0, 1)


def test_deepspeeds_switches(load):
    file = {"optimizer": {"type": "Adam", "params": {"lr": "auto"}}, "gradient_clipping": "auto"}
    with pytest.raises(ox.OptexploreError, match=r"optimizer.params.lr=...', 'gradient_clipping="):
        load(file)
    given = "optimizer.params.lr=0.1", "gradient_clipping=0", "optimizer.params.adam_w_mode=false"
    assert load(file, *given) == ox.Adam(lr=0.1)


TWO = """
model:
  optimizer_g: {_target_: torch.optim.Adam, lr: 0.1}
  optimizer_d: {_target_: torch.optim.SGD, lr: 0.2}
"""
UNNAMED = "trainer: {max_epochs: 3}\noptimizer: {lr: 0.2}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TWO, "2 optimizers: model.optimizer_g, model.optimizer_d"),
        (UNNAMED, "optimizer names no class.*SGD, Adam"),
        (HYDRA.replace("torch.optim.lr_scheduler.", "mine."), "mine.StepLR.*scheduler=null"),
        (HYDRA.replace("torch.optim.SGD", "mine.Optimizer"), "never import"),
        (HYDRA.replace("gamma", "gama"), "model.scheduler.gama"),
        (TORCHTUNE.split("lr_sch")[0] + "scheduler: cosine", "scheduler names no class"),
        ("optim: lomo\nlearning_rate: 1", "'lomo'.*choices"),
        ("base_model: m\nlearning_rate: 1\nlr_scheduler: rex", "lr_scheduler: 'rex'.*choices"),
        ("learning_rate: fast\nnum_train_epochs: 1", "learning_rate: "),
        ("zero_optimization: {stage: 3}", "no optimizer.type"),
        (deepspeed("OneCycle"), "'OneCycle'.*WarmupLR"),
        ("opt: adamw\nsched: cosine\nlr: 0.1", "We read: .*NeMo.*Hugging Face.*DeepSpeed"),
        ("optimizer: adam\nlearning_rate: 0.1\nepochs: 3", "We read: "),
        ("optim: sgd\nlr: 0.1\nnum_train_epochs: 3", "We read: "),
        ("optimizer: {type: SGD, lr: 0.1}", "We read: "),
        ("width: 3", "We read: "),
        ("name: SSD\ntask: detection\nsummary: fast\nrun: ${HOME}\nlr: 1", "We read: "),
        ("name: adamm\nlr: 0.1\nwieght_decay: 0", "Did you mean 'adam"),
        ("zero_optimization: {stage: 3}\ngradient_clipping: auto", "no optimizer.type"),
        ("name: adamw\nlearning_rate: 0.1\nwarmup_ratio: 0.1", "learning_rate"),
        ("optim: {lr: 0.1, momentum: 0.9}", "optim.name is missing"),
        ("optim:\n\tname: adam", "line 2 has a tab"),
        ("optim: galore_adamw\nlearning_rate: 1e-2", "override both"),
        ("finetuning_type: full\nuse_galore: true", "use_galore cannot be applied"),
        ("model: {optim: {name: adam}, optim_param_groups: {a: {lr: 1}}}", "set groups"),
    ],
)
def test_refusals_name_the_cause(load, text, message):
    with pytest.raises(ox.OptexploreError, match=message):
        load(text)


def test_the_overrides_that_refusals_offer_work(load):
    assert load(TWO, "model.optimizer_d=null") == ox.Adam(lr=0.1)
    assert load(UNNAMED, "optimizer.class_path=SGD") == ox.SGD(lr=0.2)
    assert load(HYDRA, "model.scheduler=null").schedule == ox.Constant()
    assert load(HYDRA, "model.scheduler.interval=step").schedule.unit == "step"
    with pytest.raises(ox.OptexploreError, match="matches nothing"):
        load("learning_rate: 0.1\nnum_train_epochs: 1", "lr=0.2")


def test_nemos_lr_decay_and_default_optimizer(load):
    config = load("optim: {lr: 0.1, sched: {name: ExponentialLR, lr_decay: 0.5}}")
    assert rates(config, 4, steps_per_epoch=2) == [0.1, 0.1, 0.05, 0.05]
    assert config.name == "adam" and "so it is adam" in config.notes[0]
