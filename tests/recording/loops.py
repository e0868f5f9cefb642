"""A small loop with places for a test to interfere."""

import torch
from torch import nn
from torch.nn import functional as F

import optexplore as ox

_fixed = torch.Generator().manual_seed(0)
X = torch.randn(64, 6, generator=_fixed)
Y = (X[:, 0] * X[:, 1] > 0).long()


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 2))


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def batches(steps):
    for _ in range(steps):
        rows = torch.randint(len(X), (16,))
        yield X[rows], Y[rows]


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def recorded(
    folder, steps=20, make=adam, model=None, before=None, loss=loss_fn, data=None, **options
):
    """Train and record. `before(step, model, opt)` is called once each batch has been drawn."""
    model = mlp() if model is None else model
    opt = make(model)
    with ox.record(model, opt, folder, **options) as rec:
        for step, batch in enumerate(rec.batches(data or batches(steps))):
            if before:
                before(step, model, opt)
            opt.zero_grad()
            (value := loss(model, batch)).backward()
            opt.step()
            rec.log(loss=value)
    return model, ox.load_recording(folder)


def alike(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))
