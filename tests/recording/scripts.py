"""Training scripts as people write them. `python scripts.py KIND FOLDER` runs one and kills it."""

import contextlib
import os
import random
import signal
import sys
import time

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data

import optexplore as ox

STEPS = 22
_fixed = torch.Generator().manual_seed(1)
X = torch.randn(100, 1, 6, 6, generator=_fixed)
Y = (X[:, 0, :3].mean((1, 2)) > 0).long() + (X[:, 0, 0, 0] > 0).long()
TOKENS = torch.randint(1, 30, (52, 9), generator=_fixed)


class Noisy(data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + 0.1 * torch.randn(1, 6, 6) * random.random(), Y[index]


def seed(number=0):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def cnn():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 3))


def loader(**options):
    sampler = data.WeightedRandomSampler(1.0 + Y, 72)
    return data.DataLoader(Noisy(), 8, sampler=sampler, **options)


def optimizer_for(model):
    params = list(model.parameters())
    groups = [{"params": params[1::2], "weight_decay": 0}, {"params": params[::2]}]
    opt = torch.optim.AdamW(groups, weight_decay=0.1)
    return opt, torch.optim.lr_scheduler.OneCycleLR(opt, [0.02, 0.01], total_steps=40)


def loss_fn(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return F.cross_entropy(model(batch[0] * (1 + 0.01 * np.random.randn())), batch[1])


class Unrecorded(contextlib.nullcontext):
    batches, log = staticmethod(iter), staticmethod(lambda **numbers: None)


def plain(folder, at_end):
    """Two batches to a step, of which some straddle two epochs."""
    seed()
    model, batches, drawn = cnn(), loader(), 0
    opt, scheduler = optimizer_for(model)
    rec = ox.record(model, opt, folder, every=5) if folder else Unrecorded()
    while True:
        for batch in rec.batches(batches):
            loss = loss_fn(model, batch)
            (loss / 2).backward()
            rec.log(loss=loss)
            drawn += 1
            if drawn % 2 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.7)
                opt.step()
                scheduler.step()
                opt.zero_grad()
            if drawn == 2 * STEPS:
                return at_end(model)


def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = cnn()

        def training_step(self, batch, batch_idx):
            logits = self.net(batch[0])
            penalty = logits.square().mean() * 0.01 * (self.current_epoch + batch_idx % 2)
            self.log("penalty", penalty, on_epoch=True)
            return F.cross_entropy(logits, batch[1]) + penalty

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            opt, scheduler = optimizer_for(self)
            return [opt], [{"scheduler": scheduler, "interval": "step"}]

    return Module()


def under_lightning(folder, at_end):
    """Nine batches to an epoch, so each epoch's last step has one."""
    import lightning

    class End(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == STEPS:
                at_end(module)

    seed()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_steps=STEPS,
        accelerator="cpu",
        accumulate_grad_batches=2,
        gradient_clip_val=0.7,
        precision="bf16-mixed",
        callbacks=[*([ox.LightningRecorder(folder, every=5)] if folder else []), End()],
        enable_model_summary=False,
        **quiet,
    )
    trainer.fit(lightning_module(), loader(), data.DataLoader(data.TensorDataset(X, Y), 50))


def language_model():
    import transformers

    sizes = {"vocab_size": 30, "n_positions": 9, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def under_trainer(folder, at_end, make_model=language_model, rows=None, kind=None, **options):
    import tempfile

    import transformers

    class End(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == STEPS:
                at_end(model)

    seed()
    rows = rows or [{"input_ids": row, "labels": row.where(row > 8, -100)} for row in TOKENS]
    with tempfile.TemporaryDirectory() as scratch:
        usual = {"max_steps": STEPS, "per_device_train_batch_size": 4, "learning_rate": 0.01}
        usual |= {"gradient_accumulation_steps": 3, "warmup_steps": 4, "weight_decay": 0.1}
        usual |= {"bf16": True, "use_cpu": True, "logging_steps": 1, "save_strategy": "no"}
        usual |= {"eval_strategy": "steps", "eval_steps": 10, "disable_tqdm": True}
        args = transformers.TrainingArguments(scratch, report_to=[], **usual | options)
        callbacks = [*([ox.TrainerRecorder(folder, every=5)] if folder else []), End()]
        trainer = (kind or transformers.Trainer)(
            make_model(), args, train_dataset=rows, eval_dataset=rows[:8], callbacks=callbacks
        )
        trainer.train()
    return trainer


def under_ddp(folder, at_end):
    place = {"rank": int(os.environ["RANK"]), "world_size": 2}
    torch.distributed.init_process_group("gloo", f"file://{folder}.store", **place)
    seed()
    model, rank = nn.parallel.DistributedDataParallel(cnn()), torch.distributed.get_rank()
    seed(rank + 1)
    opt, scheduler = optimizer_for(model)
    batches = data.DataLoader(Noisy(), 5, sampler=data.DistributedSampler(Noisy()))
    with ox.record(model, opt, folder, every=5) as rec:
        for _ in range(2):
            for batch in rec.batches(batches):
                opt.zero_grad()
                (loss := loss_fn(model, batch)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.7)
                opt.step()
                scheduler.step()
                rec.log(loss=loss, rank=rank)
    if rank == 0:
        safetensors.torch.save_file(state_of(model.module), f"{folder}.safetensors")
    with ox.record(folder=f"{folder}-rescued", rescue=True):
        for step, batch in enumerate([*batches, *batches]):
            is_spoilt = rank == 1 and (step == 3 or 10 <= step < 16)
            opt.zero_grad()
            (loss_fn(model, batch) + 1e6 * is_spoilt).backward()  # which the gradient cannot show
            opt.step()
    safetensors.torch.save_file(dict(model.module.named_parameters()), f"{folder}-{rank}.rescued")
    torch.distributed.destroy_process_group()


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


KINDS = {"plain": plain, "lightning": under_lightning, "trainer": under_trainer, "ddp": under_ddp}

if __name__ == "__main__":

    def hang_and_die(model):
        safetensors.torch.save_file(state_of(model), f"{sys.argv[2]}.safetensors")
        assert (
            not {"ipywidgets", "anywidget", "plotly"} & sys.modules.keys() or sys.argv[1] != "plain"
        )
        time.sleep(2)
        os.kill(os.getpid(), signal.SIGKILL)

    KINDS[sys.argv[1]](sys.argv[2], hang_and_die)
