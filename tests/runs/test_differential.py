"""Any set-up, trained by `Run` and by a plain torch loop on the same batches."""

import copy
import functools
import itertools
import math

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils import data

import optexplore as ox

ROWS, WORDS, LENGTH, STEPS = 22, 6, 5, 7
OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "AdamW": {
        "lr": 0.02,
        "eps": 1e-3,
    },  # with a tiny eps, a gradient of rounding makes a whole step
    "RMSprop": {"lr": 0.01, "eps": 1e-3},
    "Adagrad": {"lr": 0.05, "eps": 1e-3},
}
SCHEDULES = {
    "constant": lambda step: 1,
    "linear": lambda step: 1 - step / (STEPS - 1),
    "cosine": lambda step: (1 + math.cos(math.pi * step / (STEPS - 1))) / 2,
}
SAMPLERS = {
    "in order": lambda rows: data.SequentialSampler(rows),
    "distributed": lambda rows: data.DistributedSampler(rows, 2, 0),
    "weighted": lambda rows: data.WeightedRandomSampler(
        range(1, ROWS + 1), 17, generator=torch.Generator().manual_seed(0)
    ),
}


class Tagger(nn.Module):
    def __init__(self, frozen, tied):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 4), nn.Linear(4, WORDS)
        self.mix = nn.Linear(4, 4).requires_grad_(not frozen)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens)).tanh()).transpose(1, 2)


def loss_of_kind(kind, ignored, weight):
    """The task's options, and the same loss as a function of the outputs and the labels."""
    entropy = functools.partial(F.cross_entropy, weight=weight, ignore_index=ignored)

    def shifted(out, y):
        return entropy(out[..., :-1], y[:, 1:])

    def by_hand(out, y):
        return ((out[:, 0] - y) ** 2)[y != ignored].mean()

    def with_parts(model, batch):
        return {"loss": (fit := entropy(model(batch[0]), batch[1])) * 3, "fit": fit}

    return {
        "module": ({"criterion": nn.CrossEntropyLoss(weight, ignore_index=ignored)}, entropy),
        "shifted": ({"loss_fn": lambda m, b: shifted(m(b[0]), b[1])}, shifted),
        "by hand": ({"criterion": by_hand, "count": lambda b: (b[1] != ignored).sum()}, by_hand),
        "parts": ({"loss_fn": with_parts}, lambda out, y: 3 * entropy(out, y)),
    }[kind]


def big_batches(loader, accumulate):
    for epoch in itertools.count():
        getattr(loader.sampler, "set_epoch", bool)(epoch)
        batches = iter(loader)
        while group := list(itertools.islice(batches, accumulate)):
            yield map(torch.cat, zip(*group, strict=True))


@settings(max_examples=150)
@given(
    seed=st.integers(0, 99),
    kind=st.sampled_from(["module", "shifted", "by hand", "parts"]),
    ignored=st.sampled_from([-100, 0, 255]),
    padding=st.sampled_from([0, 0.5, 0.9]),
    weighted=st.booleans(),
    size=st.integers(1, 9),
    accumulate=st.integers(1, 4),
    sampler=st.sampled_from(list(SAMPLERS)),
    dtype=st.sampled_from([torch.float64, torch.float32]),
    layers=st.tuples(st.booleans(), st.booleans()),
    name=st.sampled_from(list(OPTIMIZERS)),
    schedule=st.sampled_from(list(SCHEDULES)),
    clip=st.sampled_from([None, 0.2]),
)
@pytest.mark.filterwarnings("error::UserWarning", "ignore:Detected call of")
def test_a_run_equals_a_plain_loop(
    seed,
    kind,
    ignored,
    padding,
    weighted,
    size,
    accumulate,
    sampler,
    dtype,
    layers,
    name,
    schedule,
    clip,
):
    torch.manual_seed(seed)
    x, y = torch.randint(WORDS, (2, ROWS, LENGTH))
    y = y.where(torch.rand(ROWS, 1) * torch.rand(LENGTH) >= padding**3, ignored)
    y[0, 1] = 1  # so that validation has something to count
    rows, model = data.TensorDataset(x, y), Tagger(*layers).to(dtype)
    loader = data.DataLoader(rows, size, sampler=SAMPLERS[sampler](rows))
    options, loss_of = loss_of_kind(
        kind, ignored, torch.rand(WORDS, dtype=dtype) if weighted else None
    )

    task = ox.Task(model, loader, data.DataLoader(rows, 4), **options)
    config = ox.optimizer(name, **OPTIMIZERS[name], schedule=schedule, clip_norm=clip)
    run = ox.Run(task, config, STEPS, device="cpu", accumulate=accumulate).advance()

    model = copy.deepcopy(model)
    opt = getattr(torch.optim, name)(model.parameters(), **OPTIMIZERS[name])
    scheduler, losses = torch.optim.lr_scheduler.LambdaLR(opt, SCHEDULES[schedule]), []
    for inputs, labels in itertools.islice(big_batches(loader, accumulate), STEPS):
        opt.zero_grad()
        loss = loss_of(model(inputs), labels)
        if not loss.isnan():
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        opt.step()
        scheduler.step()
        losses.append(loss.nan_to_num().item())

    near = 1e-9 if dtype == torch.float64 else 2e-4
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), rtol=near, atol=near)
    assert run.history.loss.tolist() == pytest.approx(losses, rel=near)
    scores, out = run.evaluate(), model(x)
    assert scores["loss"] == pytest.approx(loss_of(out, y).item(), rel=near)
    if kind == "module":
        assert scores["accuracy"] == pytest.approx(
            (out.argmax(1) == y)[y != ignored].double().mean().item()
        )
    assert run.fork(at=seed % STEPS).advance().history.equals(run.history)
