"""Training under the real fastai, Lightning and Hugging Face Trainer."""

import functools

import fastai.callback.schedule  # noqa: F401  (gives Learner fit_one_cycle and lr_find)
import lightning
import numpy as np
import pytest
import torch
import transformers
from fastai import basics as fastai_basics
from helpers import BUILT_IN, refuses, small_model, watched, weights
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import optexplore as ox

X = torch.randn(32, 3, generator=torch.Generator().manual_seed(0))
DATASET = TensorDataset(X, (X[:, 0] > 0).long())


def learner(opt_func, **options):
    loaders = (fastai_basics.DataLoader(DATASET, bs=8) for _ in range(2))
    learn = fastai_basics.Learner(
        fastai_basics.DataLoaders(*loaders, device="cpu"),
        small_model(torch.float32),
        loss_func=F.cross_entropy,
        opt_func=opt_func,
        splitter=lambda model: [list(model[:2].parameters()), list(model[2:].parameters())],
        **options,
    )
    return learn.remove_cbs([cb for cb in learn.cbs if cb.name == "progress"])


@pytest.mark.parametrize(
    "fit",
    [
        lambda learn: learn.fit(2),
        lambda learn: learn.fit(2, lr=slice(1e-3, 1e-1), wd=0.3),
        lambda learn: learn.fit_one_cycle(3, slice(0.1)),
        lambda learn: (learn.freeze(), learn.fit(1), learn.unfreeze(), learn.fit_flat_cos(2)),
    ],
    ids=["fit", "slice", "one cycle", "freeze"],
)
def test_fastai_trains_as_with_its_own_adam(fit):
    ours = learner(ox.for_fastai(ox.AdamW(lr=0.02, betas=(0.9, 0.99), eps=1e-5, weight_decay=0.1)))
    theirs = learner(functools.partial(fastai_basics.Adam, lr=0.02, wd=0.1))
    fit(ours), fit(theirs)
    torch.testing.assert_close(weights(ours.model), weights(theirs.model), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", BUILT_IN)
def test_fastai_one_cycle_with_any_optimizer(name):
    learn = learner(ox.for_fastai(name))
    learn.fit_one_cycle(4, {"adadelta": 1.0, "rprop": 0.2}.get(name, 0.02))
    assert learn.recorder.values[-1][1] < learn.recorder.values[0][1]


def test_fastai_save_load_and_lr_find(tmp_path):
    learn = learner(ox.for_fastai(ox.AdamW(lr=0.02)), path=tmp_path)
    learn.fit(1)
    learn.save("one")
    learn.fit(1)
    expected = weights(learn.model)
    learn = learner(ox.for_fastai(ox.AdamW(lr=0.02)), path=tmp_path).load("one")
    assert learn.lr_find(show_plot=False).valley > 0
    learn.fit(1)
    assert torch.equal(weights(learn.model), expected)


def test_fastai_with_a_schedule_in_the_config():
    config = ox.SGD(lr=0.1, schedule="linear")
    learn = learner(ox.for_fastai(config, total_steps=9))
    learn.fit(1, lr=0.2)
    assert learn.opt.optimizer.rates[0] == pytest.approx(0.1)
    with refuses("Two schedules"):
        learn.fit_one_cycle(2)
    with refuses("for_fastai"):
        learner(config).fit(1)


def test_what_fastai_itself_accepts():
    """The claims that docs/frameworks.md makes about `opt_func`."""
    wrapper = fastai_basics.OptimWrapper
    for wrong in (torch.optim.AdamW, fastai_basics.compose(torch.optim.AdamW, wrapper)):
        with pytest.raises((TypeError, AttributeError)):
            learner(wrong).fit(1)
    learner(functools.partial(wrapper, opt=torch.optim.AdamW)).fit(1)
    with pytest.raises(KeyError):
        learner(functools.partial(wrapper, opt=torch.optim.Adagrad)).fit_one_cycle(1)


CONFIG = ox.AdamW(lr=0.05, schedule=ox.Cosine(warmup=2), clip_norm=0.1)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = small_model(torch.float32)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        opt = CONFIG.build(self, total_steps=8)
        self.panel = ox.watch(opt)
        return opt


def test_lightning_equals_a_plain_loop_across_a_checkpoint(tmp_path):
    loader, model = DataLoader(DATASET, 8), small_model(torch.float32)
    opt = CONFIG.build(model, 8)
    losses = [
        opt.backward_step(F.cross_entropy(model(x), y)).item() for _ in range(2) for x, y in loader
    ]
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "accelerator": "cpu",
    }
    first = lightning.Trainer(max_epochs=1, **quiet)
    first.fit(half := Module(), loader)
    half.panel.close()
    first.save_checkpoint(tmp_path / "half.ckpt")
    module = Module()
    lightning.Trainer(max_epochs=2, **quiet).fit(module, loader, ckpt_path=tmp_path / "half.ckpt")
    assert torch.equal(weights(module.net), weights(model))
    assert watched(module.panel).loss.tolist() == losses[4:]


def tiny_gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


TOKENS = [{"input_ids": row, "labels": row} for row in torch.arange(128).reshape(16, 8) % 20]


def hugging_face(folder, make_optimizers, resume=None):
    model = tiny_gpt()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=TOKENS, optimizers=make_optimizers(model)
    )
    trainer.train(resume)
    return weights(model), [row["learning_rate"] for row in trainer.state.log_history[:6]]


def test_trainer_with_its_own_scheduler_equals_torch(tmp_path):
    ours = hugging_face(tmp_path, lambda model: (ox.SGD(lr=0.1, momentum=0.9).build(model), None))
    theirs = hugging_face(tmp_path, lambda m: (torch.optim.SGD(m.parameters(), 0.1, 0.9), None))
    assert torch.equal(ours[0], theirs[0]) and ours[1] == theirs[1]


def test_trainer_with_our_schedule_resumes_and_is_watched(tmp_path):
    panels = []

    def make(model):
        opt = CONFIG.build(model, 6)
        panels[:] = panels or [ox.watch(opt)]
        return opt, opt.scheduler()

    end, logged = hugging_face(tmp_path, make)
    np.testing.assert_allclose(logged, CONFIG.rates(6))
    assert watched(panels[0]).lr.tolist() == logged
    assert torch.equal(hugging_face(tmp_path, make, str(tmp_path / "checkpoint-3"))[0], end)
    with refuses(r"opt\.scheduler\(\)"):
        hugging_face(tmp_path, lambda model: (CONFIG.build(model, 6), None))


def test_a_hugging_face_model_is_a_task_that_replays():
    loader = DataLoader(TOKENS, 4, shuffle=True, collate_fn=transformers.default_data_collator)
    run = ox.Run(
        ox.Task(tiny_gpt(), loader, valid=loader), ox.AdamW(lr=0.02), 30, device="cpu"
    ).advance()
    assert run.evaluate()["loss"] < 0.7 * run.history.loss[0]
    assert run.model.lm_head.weight is run.model.transformer.wte.weight
    assert torch.equal(weights(run.fork(at=7).advance().model), weights(run.model))


def test_fastai_is_told_when_its_rate_has_no_effect():
    with pytest.warns(match="no effect on Adafactor"):
        learner(ox.for_fastai("adafactor")).fit_one_cycle(1)
    learn = learner(ox.for_fastai(ox.SGD(schedule="cosine"), total_steps=4))
    learn.fit(1)
    with pytest.warns(match="schedule is over"):
        learn.fit(1)
