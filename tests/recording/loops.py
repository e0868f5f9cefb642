"""A small loop with places for a test to interfere."""

import random

import numpy as np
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


def bits(*things):
    """The bytes of some modules' and tensors' numbers, whatever their names."""
    tensors = [
        tensor
        for each in things
        for tensor in (each.state_dict().values() if isinstance(each, nn.Module) else [each])
    ]
    return sorted(tensor.detach().double().numpy().tobytes() for tensor in tensors)


def generators():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def check_against_the_script(script, folder, forks=(1, 5)):
    """`script(k)` trains with its rates times k, and returns what it has trained."""
    truth, streams = bits(*script(1.0)), generators()
    with ox.record(folder=folder):
        recorded = bits(*script(1.0))
    assert recorded == truth and generators() == streams
    past = ox.load_recording(folder)
    run = past.replay()
    assert run.exact and bits(run.model) == truth and past.replayable == [range(past.steps)]
    assert bits(run.fork(at=0, lr_scale=0.5).advance().model) == bits(*script(0.5)) != truth
    for at in forks:
        assert bits(run.fork(at=at).advance().model) == truth
    return past, run
