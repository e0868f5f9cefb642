"""Small tasks of the kinds that people really train, and the plain loop to hold them against."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import optexplore as ox

_random = torch.Generator().manual_seed(1)
X = torch.randn(48, 4, generator=_random, dtype=torch.float64)
Y = (X[:, :3] + torch.tensor([1.0, 0, -0.5])).argmax(1)
TOKENS = torch.randint(1, 9, (24, 7), generator=_random)
LENGTHS = torch.tensor([2, 2, 3, 2, 7, 7, 6, 7] * 3)
MASK = torch.arange(7) < LENGTHS[:, None]


def seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make().double()


def classifier(dropout=0.0):
    return seeded(
        lambda: nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 3))
    )


def in_order(*tensors, size=8):
    return DataLoader(TensorDataset(*tensors), size)


def flat(*modules):
    return torch.cat([p.detach().flatten().double() for m in modules for p in m.parameters()])


def plain_loop(model, batches, loss_fn, lr=0.1):
    """A copy of the model after a step of SGD on each batch, and the losses."""
    model, losses = copy.deepcopy(model), []
    opt = torch.optim.SGD(model.parameters(), lr, momentum=0.5)
    for batch in batches:
        opt.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        opt.step()
        losses.append(loss.item())
    return model, losses


def run_of(task, steps, lr=0.1, **options):
    return ox.Run(task, ox.SGD(lr=lr, momentum=0.5), steps, device="cpu", **options).advance()


def macro_f1(outputs, targets):
    guesses, scores = outputs.argmax(1), []
    for label in range(outputs.shape[1]):
        both = ((guesses == label) & (targets == label)).sum()
        scores.append(2 * both / ((guesses == label).sum() + (targets == label).sum()).clamp(min=1))
    return torch.stack(scores).mean()


class Tempered(nn.Module):
    """Cross-entropy with a learnt temperature."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, outputs, targets):
        return F.cross_entropy(outputs * self.scale, targets)


class HeadFirst(nn.Module):
    """A head that is made before the embedding to which it is tied."""

    def __init__(self):
        super().__init__()
        self.head, self.mix = nn.Linear(4, 9, bias=False), nn.Linear(4, 4)
        self.embed = nn.Embedding(9, 4)
        self.embed.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens))).transpose(1, 2)


def once_wrong():
    """By name, a task and a run's options that version 1 trained or scored wrongly."""
    sampler, order = WeightedRandomSampler(1.0 + Y, 48), Y.argsort(stable=True)
    padded = in_order(TOKENS, TOKENS.roll(-1, 1).where(MASK, -100), size=4)
    weights = nn.CrossEntropyLoss(torch.tensor([1.0, 4, 9], dtype=torch.float64))
    return {
        "padded": (ox.Task(seeded(HeadFirst), padded), {"accumulate": 2}),
        "tied": (ox.Task(seeded(HeadFirst), padded), {"optimizer": ox.Muon(lr=0.02)}),
        "sampler": (ox.Task(classifier(), DataLoader(TensorDataset(X, Y), 8, sampler=sampler)), {}),
        "learnt": (ox.Task(classifier(), (X, Y), criterion=Tempered()), {}),
        "weighted": (ox.Task(classifier(), (X, Y), (X[order], Y[order]), 8, weights), {}),
        "metric": (
            ox.Task(classifier(), (X, Y), (X[order], Y[order]), 8, metrics={"f\r1": macro_f1}),
            {},
        ),
    }
