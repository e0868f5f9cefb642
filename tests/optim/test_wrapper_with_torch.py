"""The optimizer under torch's own tools: wrappers, hooks, tensor rates and checkpoints."""

import copy
import io
import itertools

import lightning
import pytest
import pytorch_optimizer
import torch
import torch.distributed.checkpoint as dcp
from helpers import loss_of, one_weight, refuses, small_model, train, watched, weights
from real_tasks import HeadFirst
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

import optexplore as ox

TORCHS = [
    "SGD",
    "Adam",
    "AdamW",
    "Adagrad",
    "RMSprop",
    "Adadelta",
    "Adamax",
    "NAdam",
    "RAdam",
    "Rprop",
]


@pytest.mark.parametrize(
    "wrap", [torch.compile, nn.DataParallel, lambda m: torch.compile(nn.DataParallel(m))]
)
def test_patterns_and_checkpoints_see_through_wrappers(wrap):
    config = ox.AdamW(lr=0.1, groups=[ox.Group("3", lr_mult=3)])
    bare, inner = small_model(), small_model()
    ours, wrapped = config.build(bare), config.build(wrap(inner))
    assert wrapped.members == ours.members == config.build(wrap(inner).named_parameters()).members
    train(inner, wrapped, 2)
    bare.load_state_dict(inner.state_dict()), ours.load_state_dict(wrapped.state_dict())
    assert torch.equal(train(bare, ours, 2), train(inner, wrapped, 2))
    assert ox.SGD(groups=[ox.Group("module.3")]).build(nn.DataParallel(inner)).members["module.3"]


def test_muon_gives_a_tied_head_to_adamw():
    assert ox.Muon().build(HeadFirst()).members["default"] == ["mix.weight"]


@pytest.mark.parametrize("name", ["sgd", "adamw", "lion"])
@pytest.mark.parametrize("given", ["config", "group"])
def test_a_rate_in_a_tensor_is_changed_in_place(name, given):
    def trained(rate):
        model = small_model()
        config = ox.optimizer(name, lr=rate if given == "config" else 0.5, schedule="linear")
        opt = config.build(
            [{"params": model.parameters(), "lr": rate}] if given == "group" else model, 9
        )
        train(model, opt, 2)
        opt.set(lr=0.25)
        opt.load_state_dict(opt.state_dict())
        return train(model, opt, 2), opt

    rate = torch.tensor(0.5)
    ours, opt = trained(rate)
    assert opt.param_groups[0]["lr"] is rate and rate == 0.125 == opt.rates[0]
    torch.testing.assert_close(ours, trained(0.5)[0])


def test_a_rate_can_be_put_in_a_tensor_after_building():
    opt = ox.SGD(lr=0.1, schedule="linear").build([one_weight()], 3)
    rate = opt.param_groups[0]["lr"] = torch.tensor(0.1)
    opt.step()
    assert rate == 0.05


def test_two_optimizers_of_one_config_do_not_share_its_tensor():
    config = ox.SGD(lr=torch.tensor(0.1))
    first, second = (config.build([one_weight()]) for _ in range(2))
    first.set(lr=0.5)
    assert second.rates == pytest.approx([0.1]) and torch.is_tensor(second.param_groups[0]["lr"])
    assert ox.Run("spirals", config, 4).advance(2).set(lr=0.3).advance().fork(at=1).advance().exact


@pytest.mark.parametrize(
    "config", [ox.AdamW(), ox.Lion(), ox.optimizer(torch.optim.ASGD)], ids=repr
)
def test_hooks_behave_as_on_a_torch_optimizer(config):
    def calls(make):
        model, seen = small_model(), []
        opt = make(model)

        def note(name, result=lambda *_: None):
            return lambda got, *more: seen.append((name, got is opt)) or result(*more)

        opt.register_state_dict_pre_hook(note("save"))
        opt.register_state_dict_post_hook(note("saved", lambda state: {**state, "mine": 1}))
        opt.register_load_state_dict_pre_hook(note("load", lambda s: seen.append(s.pop("mine"))))
        opt.register_load_state_dict_post_hook(note("loaded"))
        with register_optimizer_step_post_hook(note("step")):
            train(model, opt, 2)
        opt.load_state_dict(state := opt.state_dict())
        return seen, state["mine"]

    assert calls(config.build) == calls(lambda model: torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize("name", TORCHS)
def test_torchs_own_table_of_inputs(name, monkeypatch):
    # Importing it would forbid setting torch's switches for the rest of this process.
    monkeypatch.setattr(torch.backends, "disable_global_flags", lambda: None)
    from torch.testing._internal.common_optimizers import optim_db

    (info,) = (info for info in optim_db if info.optim_cls.__name__ == name)
    for case in info.optim_inputs_func(device="cpu"):
        options, ours, theirs = case.kwargs, small_model(), small_model()
        opt = ox.optimizer(name, **copy.deepcopy(options)).build(ours)
        plain = info.optim_cls(theirs.parameters(), **options)
        torch.testing.assert_close(train(ours, opt, 5), train(theirs, plain, 5), msg=case.desc)
        assert type(opt.param_groups[0]["lr"]) is type(plain.param_groups[0]["lr"]), case.desc


def test_a_groups_own_keys_are_kept_and_slips_are_not():
    opt = ox.AdamW().build([{"params": [one_weight()], "lr_scale": 0.5, "layer_id": 3}])
    opt.load_state_dict(state := opt.state_dict())
    assert opt.param_groups[0]["lr_scale"] == state["param_groups"][0]["lr_scale"] == 0.5
    for slip in ("weight_decy", "learning_rate"):
        with refuses("Did you mean"):
            ox.AdamW().build([{"params": [one_weight()], slip: 0.5}])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("name", ["adamw", "sgd", "lion"])
def test_distributed_checkpoints_resume_with_the_schedule(name, flatten, tmp_path):
    config = ox.optimizer(name, lr=0.1, schedule=ox.Cosine(warmup=2), decay_bias_and_norm=False)
    options = distributed.StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_of(model, opt):
        return dict(zip("mo", distributed.get_state_dict(model, opt, options=options), strict=True))

    model, twin = small_model(), small_model()
    opt, resumed = config.build(model, 12), config.build(twin, 12)
    train(model, opt, 4)
    opt.set(lr=0.05)
    dcp.save(state_of(model, opt), checkpoint_id=tmp_path)
    dcp.load(state := state_of(twin, resumed), checkpoint_id=tmp_path)
    assert resumed.steps_taken == 0
    distributed.set_state_dict(
        twin, resumed, model_state_dict=state["m"], optim_state_dict=state["o"], options=options
    )
    assert torch.equal(train(twin, resumed, 4), train(model, opt, 4))


def test_resuming_under_another_rate_names_both(recwarn):
    model = small_model()
    old = ox.AdamW(lr=0.1, schedule="cosine").build(model, 10)
    train(model, old, 2)
    old.set(lr=0.07)
    old.config.build(model, 10).load_state_dict(old.state_dict())
    assert not recwarn
    new = old.config.replace(lr=0.02).build(model, 10)
    with pytest.warns(match=r"lr=0\.1.*lr=0\.02.*opt\.set\(lr=0\.02\)"):
        new.load_state_dict(old.state_dict())
    new.set(lr=0.02)
    assert new.rates == pytest.approx([new.config.rates(10)[2]])


def test_no_torch_optimizers_state_loads_into_another():
    states = {}
    for name in TORCHS:
        plain = getattr(torch.optim, name)((model := small_model()).parameters())
        train(model, plain, 1)
        states[name] = plain.state_dict()
    lion = pytorch_optimizer.Lion(model.parameters())
    train(model, lion, 1)
    states["another library's Lion"] = lion.state_dict()
    for (saver, state), loader in itertools.product(states.items(), ox.optimizers()):
        opt = ox.optimizer(loader).build(small_model())
        if saver.lower() == loader:
            opt.load_state_dict(state)
            assert opt.steps_taken == (loader != "sgd")
        else:
            with refuses("saved by another optimizer"):
                opt.load_state_dict(state)


@pytest.mark.parametrize("name", ["adamw", "rmsprop", "adagrad", "sgd", "lion"])
def test_a_sparse_embedding_trains_as_a_dense_one(name):
    def trained(sparse):
        table = nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=sparse)
        opt = ox.optimizer(name, lr=0.1, weight_decay=0.1).build(table)
        for rows in ([0, 0, 3], [1, 3]):
            opt.backward_step(table(torch.tensor(rows)).square().sum())
        return table.weight

    torch.testing.assert_close(trained(True), trained(False))
    table = nn.Embedding(5, 2, sparse=True)
    with refuses("sparse=False"):
        ox.optimizer(torch.optim.ASGD).build(table).backward_step(table(torch.tensor(1)).sum())


def test_adagrad_makes_the_state_of_a_late_parameter(monkeypatch):
    """torch 2.11 does not, and here this torch is kept from it."""
    real = torch.optim.Adagrad._init_group

    def strict(self, group, *lists):
        assert all("sum" in self.state[param] for param in group["params"])
        return real(self, group, *lists)

    monkeypatch.setattr(torch.optim.Adagrad, "_init_group", strict)
    early, late = one_weight(), one_weight()
    opt = ox.Adagrad(lr=1, initial_accumulator_value=3).build([early])
    opt.add_param_group({"params": [late]})
    opt.backward_step((early + late).sum())
    assert late.item() == early.item() == pytest.approx(-0.5)


def test_a_schedule_cannot_take_a_beta_past_one():
    config = ox.Adam(schedules={"beta1": ox.Constant(warmup=10) * 1.2})
    for use in (lambda: config.build([one_weight()], 20), lambda: ox.race("ravine", [config])):
        with refuses("beta1 to 1.08 at step 9"):
            use()
    model = small_model()
    with refuses("beta1 to 1.08"):
        train(model, config.build(model), 20)
    grouped = ox.Adam(schedules={"beta1": ox.Constant() * 1.05}, groups=[ox.Group("0", beta1=0.99)])
    with refuses("beta1 to 1.0395"):
        grouped.build(model)


class Averaged(lightning.LightningModule):
    """The manual's recipe."""

    def __init__(self):
        super().__init__()
        self.net = small_model()

    def training_step(self, batch):
        return loss_of(self.net, self.global_step)

    def validation_step(self, batch):
        return loss_of(self.net)

    def on_validation_start(self):
        self.optimizers().eval()

    def on_validation_end(self):
        self.optimizers().train()

    def configure_optimizers(self):
        return ox.ScheduleFreeAdamW(lr=0.1).build(self)


@pytest.mark.parametrize("when", [True, False], ids=["after the epoch", "during validation"])
def test_schedule_free_under_lightning_across_a_resume(when, tmp_path):
    def fit(epochs, **resume):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "last", save_on_train_epoch_end=when
        )
        quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(
            max_epochs=epochs, num_sanity_val_steps=0, callbacks=[saver], **quiet
        )
        trainer.fit(module := Averaged(), DataLoader(range(3)), DataLoader(range(1)), **resume)
        return weights(module.net)

    fit(2)
    model = small_model()
    truth = train(model, ox.ScheduleFreeAdamW(lr=0.1).build(model), 12)
    assert torch.equal(fit(4, ckpt_path=tmp_path / "last.ckpt"), truth)


def test_watch_sees_true_gradients_under_a_scaler():
    weight = torch.tensor([3.0, 4.0], requires_grad=True)
    opt, scaler = torch.optim.SGD([weight], 1.0, fused=True), torch.amp.GradScaler("cpu")
    panel = ox.watch(opt)
    panel.set(clip_norm=1)
    scaler.scale(weight.square().sum() / 2).backward()
    scaler.step(opt), scaler.update()
    assert watched(panel).grad_norm[0] == 5
    assert weight.tolist() == pytest.approx([2.4, 3.2])


def test_an_outside_optimizers_counters_load_safely():
    model, file = small_model(), io.BytesIO()
    config = ox.optimizer(pytorch_optimizer.StableSPAM)
    opt = config.build(model)
    train(model, opt, 3)
    torch.save(opt.state_dict(), file)
    resumed = config.build(twin := copy.deepcopy(model))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(train(twin, resumed, 3), train(model, opt, 3))
