"""The trainings on which the rescue's rules were tuned.

A function in RUINED takes `ruined`, and returns its loss on clean data before and after training.
One in HEALTHY returns the modules that it has trained.
"""

import copy
import math
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler


def mlp(inputs, outputs, width=64, act=nn.ReLU):
    layers = nn.Linear(inputs, width), act(), nn.Linear(width, width), act()
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def regression(size=32):
    x = torch.randn(2048, 10)
    y = x[:, :1] * x[:, 1:2] + torch.sin(2 * x[:, 2:3]) + x[:, 3:4] + 0.1 * torch.randn(2048, 1)
    return mlp(10, 1), x, y, F.mse_loss, size


def digits(size=32, convolves=False):
    data = load_digits()
    x, y = torch.tensor(data.data / 16).float(), torch.tensor(data.target)
    if not convolves:
        return mlp(64, 10), x, y, F.cross_entropy, size
    first = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    second = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU()
    model = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(256, 10))
    return model, x.view(-1, 1, 8, 8), y, F.cross_entropy, size


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, 32), nn.Parameter(torch.zeros(16, 32))
        self.block = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
        self.head = nn.Linear(32, 128)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(16)
        return self.head(self.block(self.tokens(x) + self.places, mask)).transpose(1, 2)


def text(size=16):
    source = Path(copy.__file__).read_text().encode("ascii", "ignore")
    windows = torch.tensor(list(source)).unfold(0, 17, 3)
    return Transformer(), windows[:, :-1], windows[:, 1:], F.cross_entropy, size


cnn = partial(digits, convolves=True)


def fit(problem, optimizer, steps=400, spoil=None, schedule=None, clip=None, half=False):
    """`spoil(step, x, y)` gives another batch. Returns the model, and its first and last loss."""
    model, x, y, criterion, size = problem()
    opt = optimizer(model.parameters())
    scheduler = schedule and schedule(opt)
    scaler = torch.amp.GradScaler("cpu", enabled=half)

    @torch.no_grad()
    def evaluate():
        return criterion(model.eval()(x[:1024]), y[:1024]).item()

    first = evaluate()
    model.train()
    for step in range(steps):
        rows = torch.randint(len(x), (size,)) if size else slice(256)
        inputs, targets = spoil(step, x[rows], y[rows]) if spoil else (x[rows], y[rows])
        opt.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=half):
            loss = criterion(model(inputs), targets)
        scaler.scale(loss).backward()
        if clip:
            scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(opt)
        scaler.update()
        if scheduler:
            scheduler.step()
    return model, first, evaluate()


def at(steps, change):
    return lambda step, x, y: change(x, y) if step in steps else (x, y)


def warm_up(length, height=1):
    return partial(lr_scheduler.LambdaLR, lr_lambda=lambda n: height * min(1, (n + 1) / length))


def twins(problem, optimizer, fault, **options):
    """The healthy twin has the `options`, and the ruined one the `fault` on top of them."""
    return lambda ruined: fit(problem, optimizer, **options | (fault if ruined else {}))[1:]


def few_digits():
    model, x, y, criterion, _ = digits()
    return model, x[:256], y[:256], criterion, 0


def late_spike(ruined):
    """Adam's second moment sinks with the gradients. At seed 0 this ends during the spike."""
    adam = partial(Adam, lr=0.03, betas=(0.9, 0.99), eps=1e-12 if ruined else 1e-6)
    return fit(few_digits, adam, 2090)[1:]


sgd, adam = partial(SGD, lr=0.02, momentum=0.9), partial(Adam, lr=3e-3)
RUINED = {
    "MLP, one NaN batch": twins(
        regression, adam, {"spoil": at({200}, lambda x, y: (x * math.nan, y))}
    ),
    "MLP, three batches in wrong units": twins(
        regression, sgd, {"spoil": at({90, 200, 310}, lambda x, y: (x * 100, y))}
    ),
    "MLP, targets of -9999 under Adam": twins(
        regression, adam, {"spoil": at({25}, lambda x, y: (x, y * 0 - 9999))}
    ),
    "CNN, infinite pixels": twins(cnn, sgd, {"spoil": at({50, 350}, lambda x, y: (x / 0, y))}),
    "CNN, 30 batches of wrong labels": twins(
        cnn, sgd, {"spoil": at(range(365, 395), lambda x, y: (x, (y + 1) % 10))}
    ),
    "Transformer, 40 batches of noise": twins(
        text, adam, {"spoil": at(range(355, 395), lambda x, y: (x, torch.randint_like(y, 128)))}
    ),
    "MLP, SGD's warm-up 30 times too high": twins(
        regression, sgd, {"schedule": warm_up(300, 30)}, schedule=warm_up(300)
    ),
    "MLP, Adam's warm-up 200 times too high": twins(
        digits, adam, {"schedule": warm_up(350, 200)}, schedule=warm_up(350)
    ),
    "Transformer, warm-up 100 times too high": twins(
        text, adam, {"schedule": warm_up(300, 100)}, schedule=warm_up(300), clip=1.0
    ),
    "MLP, Adam's late spike": late_spike,
    "CNN in fp16, large inputs": twins(
        cnn, adam, {"spoil": at({100}, lambda x, y: (x * 1e5, y))}, half=True, steps=150
    ),
    "MLP in fp16, 40 batches overflow": twins(
        regression, adam, {"spoil": at(range(30, 70), lambda x, y: (x * 1e5, y))}, half=True, clip=5
    ),
}


def gan(wasserstein=False):
    generator, critic = mlp(4, 2), mlp(2, 1)
    opts = [Adam(each.parameters(), 2e-3, (0.5, 0.999)) for each in (generator, critic)]
    cost = torch.mean if wasserstein else lambda scores: F.softplus(scores).mean()
    for _ in range(500):
        real = F.normalize(torch.randn(64, 2).round() + 1e-3) * 2 + 0.05 * torch.randn(64, 2)
        fake = generator(torch.randn(64, 4))
        opts[1].zero_grad()
        (cost(-critic(real)) + cost(critic(fake.detach()))).backward()
        opts[1].step()
        for weight in critic.parameters() if wasserstein else ():
            weight.data.clamp_(-0.1, 0.1)
        opts[0].zero_grad()
        cost(-critic(fake)).backward()
        opts[0].step()
    return generator, critic


def reinforce():
    """A corridor whose only reward is at its far end."""
    policy = mlp(8, 2)
    opt = Adam(policy.parameters(), 3e-3)
    for _ in range(150):
        place, chosen = 0, []
        while place < 7 and len(chosen) < 14:
            actions = torch.distributions.Categorical(logits=policy(torch.eye(8)[place]))
            action = actions.sample()
            chosen.append(actions.log_prob(action))
            place = max(0, place + 2 * action.item() - 1)
        opt.zero_grad()
        (-torch.stack(chosen).sum() * (10.0 if place == 7 else -0.01)).backward()
        opt.step()
    return policy


def dqn():
    q = mlp(12, 2)
    target, opt = copy.deepcopy(q), Adam(q.parameters(), 3e-3)
    for step in range(600):
        places, actions = torch.randint(11, (32,)), torch.randint(2, (32, 1))
        after = (places + 2 * actions[:, 0] - 1).clamp(min=0)
        with torch.no_grad():
            value = torch.where(after == 11, 10.0, 1 + 0.95 * target(torch.eye(12)[after]).amax(1))
        opt.zero_grad()
        F.mse_loss(q(torch.eye(12)[places]).gather(1, actions)[:, 0], value).backward()
        opt.step()
        if step % 60 == 59:
            target.load_state_dict(q.state_dict())
    return q


def heavy_tailed():
    model, x, y, criterion, size = regression()
    return model, x, (y / 2 + torch.randn_like(y)).exp(), criterion, size


def healthy(*given, **options):
    return lambda: fit(*given, **options)[0]


restarts = partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=100)
cyclic = partial(lr_scheduler.CyclicLR, base_lr=1e-3, max_lr=0.06, step_size_up=60)
one_cycle = partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=400)
HEALTHY = {
    "GAN": gan,
    "WGAN with clipped weights": partial(gan, wasserstein=True),
    "REINFORCE, sparse reward": reinforce,
    "DQN": dqn,
    "Digits, batches of 1": healthy(partial(digits, 1), adam, 1500),
    "Digits, batches of 4": healthy(partial(digits, 4), sgd, 1500),
    "Digits, long converged": healthy(digits, partial(Adam, lr=0.01), 2000),
    "Regression, batches of 1": healthy(partial(regression, 1), adam, 1500),
    "Regression, log-normal targets": healthy(heavy_tailed, adam, 1000),
    "Regression, full batch": healthy(partial(regression, 0), partial(Adam, lr=0.01), 1000),
    "Regression, RMSprop": healthy(regression, partial(RMSprop, lr=0.01), 600),
    "Regression, cyclic rate": healthy(regression, sgd, 600, schedule=cyclic),
    "CNN, warm restarts": healthy(cnn, partial(Adam, lr=0.03), schedule=restarts),
    "Transformer, warm restarts": healthy(text, partial(AdamW, lr=0.03), schedule=restarts),
    "Transformer, batches of 1": healthy(partial(text, 1), adam, 600),
    "Digits, one cycle": healthy(digits, adam, schedule=one_cycle),
    "Digits, fp16": healthy(digits, adam, half=True, clip=1.0),
}
