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
