"""Tasks that use everything that makes replay hard."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

import optexplore as ox

X = torch.randn(41, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


class Awkward(nn.Module):
    """BatchNorm, dropout, and weights that are tied, frozen and unused."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.rest = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 2))

    def forward(self, x):
        return self.rest(self.tied(self.frozen(self.first(x))))


class Augmented(Dataset):
    """Draws on all three global generators."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + 0.1 * (torch.randn(4) + random.random() + np.random.rand()), Y[index]


def awkward_task(**options):
    return ox.Task(Awkward, Augmented(), valid=(X, Y), batch_size=8, **options)


def awkward_run(config=None, steps=40, **options):
    config = config or ox.AdamW(lr=0.01, schedule=ox.Cosine(warmup=3))
    return ox.Run(awkward_task(), config, steps, **{"device": "cpu", "eval_every": 7, **options})


class Mixed(nn.Module):
    """A layer of each kind that μP tells apart. One of them grows faster in its outputs."""

    def __init__(self, width, readout=nn.Linear):
        super().__init__()
        self.embed, self.conv = nn.Embedding(11, width), nn.Conv1d(width, width, 3)
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, width * width // 8)
        self.down, self.head = nn.Linear(width * width // 8, width), readout(width, 5)
        self.double()

    def forward(self, tokens):
        x = self.norm(self.conv(self.embed(tokens).mT).mean(2))
        return self.head(self.down(self.up(x).tanh()).tanh())


def mixed_data():
    return torch.arange(96).square().remainder(11).reshape(24, 4), torch.arange(24) % 5


def fill_with_waves(model):
    """Weights that depend on no random generator."""
    for index, param in enumerate(model.parameters()):
        param.data = 0.2 * (index + torch.arange(param.numel()).double() ** 2).sin().view_as(param)
    return model
