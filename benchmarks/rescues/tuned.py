"""Model-written trainings on which the rescue's rules were tuned.

RUINED: `f(ruined)` gives the loss on clean held-out data before and after; `f(False)` has no fault.
HEALTHY: `f()` gives the modules of a sound training whose loss curve is awkward.
All randomness comes from torch's global generator.
"""

import copy
from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.distributions import Categorical, Normal
from torch.optim import lr_scheduler as lrs
from torch.utils.data import DataLoader, TensorDataset

bce = F.binary_cross_entropy_with_logits


def mlp(*sizes, act=nn.ReLU):
    return nn.Sequential(*[m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), act())][:-1])


def cnn():
    layers = [nn.Unflatten(1, (1, 8, 8))]
    for a, b, stride in (1, 8, 1), (8, 16, 2):
        layers += [nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10))


class LM(nn.Module):
    def __init__(self, pre_norm=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 32), nn.Linear(32, 32)
        self.place = nn.Parameter(0.1 * torch.randn(12, 32))
        self.block = nn.TransformerEncoderLayer(
            32, 2, 64, 0.0, batch_first=True, norm_first=pre_norm
        )

    def forward(self, x):
        future = torch.ones(12, 12, dtype=torch.bool).triu(1)
        return self.head(self.block(self.embed(x) + self.place, future)).transpose(1, 2)


def step(opt, loss, clip=None):
    opt.zero_grad()
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_([p for g in opt.param_groups for p in g["params"]], clip)
    opt.step()


class Task:
    """A model, its loss and its data, the first 300 rows of which are held out."""

    def __init__(self, model, x, y, loss=F.cross_entropy):
        self.model, self.loss, self.x, self.y = model, loss, x[300:], y[300:]
        self.held = x[:300], y[:300]
        self.first = self.score()

    @torch.no_grad()
    def score(self):
        value = self.loss(self.model.eval()(self.held[0]), self.held[1]).item()
        self.model.train()
        return value

    def batches(self, steps, size=32):
        for rows in torch.randint(len(self.x), (steps, size)):
            yield self.x[rows], self.y[rows]

    def epochs(self, count, size=32):
        loader = DataLoader(TensorDataset(self.x, self.y), size, shuffle=True)
        return (batch for _ in range(count) for batch in loader)

    def fit(self, opt, batches, fault=None, at=(), sched=None, clip=None):
        for i, (x, y) in enumerate(batches):
            x, y = fault(x, y) if fault and i in at else (x, y)
            step(opt, self.loss(self.model(x), y), clip)
            if sched:
                sched.step()
        return self.first, self.score()


@cache
def digit_arrays():
    return load_digits(return_X_y=True)


def digits(model):
    x, y = map(torch.tensor, digit_arrays())
    order = torch.randperm(len(x))
    return Task(model, x[order].float() / 16, y[order])


def table(model):
    x = torch.randn(3000, 8)
    y = x[:, :1].sin() + x[:, 1:2] * x[:, 2:3] + 0.5 * x[:, 3:4] + 0.1 * torch.randn(3000, 1)
    return Task(model, x, y, F.mse_loss)


def text(model):
    """Strings from a Markov chain with a few likely successors to each token."""
    chain, tokens = (4 * torch.randn(32, 32)).softmax(1), [torch.randint(32, (3000, 1))]
    for _ in range(12):
        tokens.append(chain[tokens[-1][:, 0]].multinomial(1))
    tokens = torch.cat(tokens, 1)
    return Task(model, tokens[:, :-1], tokens[:, 1:])


def missing_cells(ruined):
    t = table(mlp(8, 64, 64, 1))
    opt = optim.AdamW(t.model.parameters(), 3e-3)
    at = (57, 190, 191, 340) if ruined else ()
    return t.fit(opt, t.epochs(5), lambda x, y: (x.where(x != x.max(), torch.nan), y), at, clip=1)


def sentinel_targets(ruined):
    t = table(mlp(8, 64, 64, 1))
    opt = optim.RMSprop(t.model.parameters(), 2e-3)
    at = range(45, 500, 83) if ruined else ()
    return t.fit(opt, t.batches(500), lambda x, y: (x, y.where(y != y[0], -9999)), at)


def raw_pixels(ruined):
    t = digits(mlp(64, 64, 64, 10))
    opt = optim.SGD(t.model.parameters(), 0.08, momentum=0.9, nesterov=True)
    at = (110,) if ruined else ()
    return t.fit(opt, t.epochs(9), lambda x, y: (255 * x, y), at, lrs.StepLR(opt, 150, 0.5))


def all_padding(ruined):
    """The loss is divided by the count of real tokens, and one micro-batch has none."""
    t = text(LM())
    opt = optim.AdamW(t.model.parameters(), 5e-3)
    for i, (x, y) in enumerate(t.batches(450, 8)):
        real = torch.arange(12) < torch.randint(6, 13, (8, 1)) * (not ruined or i != 271)
        losses = F.cross_entropy(t.model(x), y, reduction="none")
        ((losses * real).sum() / real.sum() / 3).backward()
        if i % 3 == 2:
            opt.step()
            opt.zero_grad()
    return t.first, t.score()


def shifted_labels(ruined):
    t = digits(cnn())
    opt = optim.SGD(t.model.parameters(), 0.03, momentum=0.9, weight_decay=5e-4)
    at = range(300, 322) if ruined else ()
    return t.fit(opt, t.epochs(7), lambda x, y: (x, (y + 1) % 10), at)


def static(ruined):
    t = digits(cnn())
    body = optim.SGD(t.model[:-1].parameters(), 0.05, momentum=0.9)
    head = optim.Adam(t.model[-1].parameters(), 3e-3)
    for i, (x, y) in enumerate(t.batches(300)):
        noise = 255 * torch.rand_like(x)
        t.model.zero_grad()
        t.loss(t.model(noise if ruined and 240 <= i < 255 else x), y).backward()
        body.step()
        head.step()
    return t.first, t.score()


def repeated_token(ruined):
    t = text(LM())
    opt = optim.Adam(t.model.parameters(), 0.015)
    at = range(260, 290) if ruined else ()
    return t.fit(opt, t.batches(300, 16), lambda x, y: (0 * x, 0 * y), at)


def stuck_sensor(ruined):
    t = table(mlp(8, 64, 64, 1, act=nn.GELU))
    opt = optim.Adagrad(t.model.parameters(), 0.03)
    at = range(25, 37) if ruined else ()
    return t.fit(opt, t.batches(600), lambda x, y: (x, torch.full_like(y, 1023)), at)


def lm_warm_up(ruined):
    t = text(LM(pre_norm=False))
    opt = optim.AdamW(t.model.parameters(), 1.0 if ruined else 0.01)
    sched = lrs.LambdaLR(opt, lambda i: min(1, (i + 1) / 200))
    return t.fit(opt, t.batches(300, 16), sched=sched, clip=1)


def one_cycle(ruined):
    t = digits(mlp(64, 64, 64, 10))
    opt = optim.SGD(t.model.parameters(), 0.1, momentum=0.9)
    return t.fit(opt, t.batches(600), sched=lrs.OneCycleLR(opt, 2.0 if ruined else 0.1, 600))


def late_spike(ruined):
    """Once the data is fitted the second moment decays, and a tiny epsilon lets steps grow."""
    t = digits(mlp(64, 48, 48, 48, 10))
    t.x, t.y = t.x[:400], t.y[:400]
    opt = optim.Adam(t.model.parameters(), 0.02, (0.9, 0.95), 1e-15 if ruined else 1e-4)
    return t.fit(opt, t.batches(1400, 128))


def mismatched_betas(ruined):
    """A long memory in the first moment and a short one in the second go unstable late."""
    t = table(mlp(8, 48, 48, 1))
    opt = optim.Adam(t.model.parameters(), 3e-3, (0.99, 0.9) if ruined else (0.9, 0.999))
    return t.fit(opt, t.batches(1200))


def unscaled_half(ruined):
    """A fixed loss scale with no check for overflow."""
    t = table(mlp(8, 32, 32, 1))
    opt, scale = optim.Adam(t.model.parameters(), 5e-3), 2.0 ** (16 if ruined else 7)
    for x, y in t.batches(500, 16):
        with torch.autocast("cpu", torch.float16):
            loss = t.loss(t.model(x), y)
        opt.zero_grad()
        (scale * loss).backward()
        for p in t.model.parameters():
            p.grad /= scale
        opt.step()
    return t.first, t.score()


def scaled_half(ruined):
    """The scaler skips the update, but the overflow has reached BatchNorm's running statistics."""
    t = digits(cnn())
    opt, scaler = optim.AdamW(t.model.parameters(), 3e-3), torch.amp.GradScaler("cpu")
    for i, (x, y) in enumerate(t.batches(150, 16)):
        with torch.autocast("cpu", torch.float16):
            loss = t.loss(t.model(65535 * x if ruined and i == 95 else x), y)
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
    return t.first, t.score()


def ring(n):
    angle = torch.randint(6, (n, 1)) * torch.pi / 3
    return 2 * torch.cat([angle.cos(), angle.sin()], 1) + 0.15 * torch.randn(n, 2)


def gan():
    g, d = mlp(4, 48, 48, 2), mlp(2, 48, 48, 1, act=nn.LeakyReLU)
    g_opt, d_opt = (optim.Adam(m.parameters(), 2e-3, (0.5, 0.999)) for m in (g, d))
    for _ in range(900):
        fake = g(torch.randn(64, 4))
        step(d_opt, F.softplus(-d(ring(64))).mean() + F.softplus(d(fake.detach())).mean())
        step(g_opt, F.softplus(-d(fake)).mean())
    return g, d


def wgan():
    g, d = mlp(4, 48, 48, 2), mlp(2, 48, 48, 1)
    g_opt, d_opt = (optim.Adam(m.parameters(), 3e-3, (0.0, 0.9)) for m in (g, d))
    for i in range(1200):
        real, fake = ring(64), g(torch.randn(64, 4))
        mix = real.lerp(fake.detach(), torch.rand(64, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(d(mix).sum(), mix, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        step(d_opt, d(fake.detach()).mean() - d(real).mean() + 0.3 * penalty)
        if i % 3 == 2:
            step(g_opt, -d(fake).mean())
    return g, d


def push(state, action):
    """A puck on a line, pushed left, not at all or right, and rewarded near the origin."""
    speed = 0.8 * state[:, 1] + 0.2 * (action - 1)
    place = (state[:, 0] + 0.5 * speed).clamp(-3, 3)
    return torch.stack([place, speed], 1), (-2 * place**2).exp()


@torch.no_grad()
def play(policy, games):
    """The states, actions and discounted returns of some games of 16 moves."""
    state, states, actions, returns = torch.randn(games, 2), [], [], []
    for _ in range(16):
        states.append(state)
        actions.append(Categorical(logits=policy(state)).sample())
        state, reward = push(state, actions[-1])
        returns.append(reward)
    for i in reversed(range(15)):
        returns[i] += 0.9 * returns[i + 1]
    return torch.cat(states), torch.cat(actions), torch.cat(returns)


def reinforce():
    policy = mlp(2, 32, 3, act=nn.Tanh)
    opt = optim.Adam(policy.parameters(), 0.01)
    for _ in range(250):
        s, a, gain = play(policy, 8)
        step(opt, -(Categorical(logits=policy(s)).log_prob(a) * (gain - gain.mean())).mean())
    return policy


def ppo():
    nets = nn.ModuleList([mlp(2, 32, 3, act=nn.Tanh), mlp(2, 32, 1, act=nn.Tanh)])
    (policy, value), opt = nets, optim.Adam(nets.parameters(), 5e-3, eps=1e-5)
    for _ in range(40):
        s, a, gain = play(policy, 16)
        with torch.no_grad():
            old, edge = Categorical(logits=policy(s)).log_prob(a), gain - value(s)[:, 0]
            edge = (edge - edge.mean()) / edge.std()
        for k in torch.cat([torch.randperm(256) for _ in range(4)]).split(64):
            pi = Categorical(logits=policy(s[k]))
            ratio = (pi.log_prob(a[k]) - old[k]).exp()
            aim = torch.min(ratio * edge[k], ratio.clamp(0.8, 1.2) * edge[k]) + 0.01 * pi.entropy()
            step(opt, 0.5 * F.mse_loss(value(s[k])[:, 0], gain[k]) - aim.mean(), 0.5)
    return policy, value


def dqn():
    q, replay = mlp(2, 32, 32, 3), torch.zeros(4800, 6)
    opt = optim.Adam(q.parameters(), 2e-3)
    for i in range(1200):
        if i % 80 == 0:
            target = copy.deepcopy(q).requires_grad_(False)
        if i % 16 == 0:
            state = torch.randn(4, 2)
        action = q(state).argmax(1).where(torch.rand(4) > 1 - i / 1300, torch.randint(3, (4,)))
        after, reward = push(state, action)
        replay[4 * i : 4 * i + 4], state = torch.column_stack([state, action, reward, after]), after
        s, a, r, s2 = replay[torch.randint(4 * i + 4, (32,))].split([2, 1, 1, 2], 1)
        step(opt, F.smooth_l1_loss(q(s).gather(1, a.long()), r + 0.9 * target(s2).amax(1, True)))
    return q


def online():
    t = digits(mlp(64, 32, 10))
    t.fit(optim.SGD(t.model.parameters(), 0.05), t.batches(2000, 1))
    return t.model


def warm_restarts():
    t = digits(cnn())
    opt = optim.SGD(t.model.parameters(), 0.15, momentum=0.9, weight_decay=2e-3)
    t.fit(opt, t.batches(450, 16), sched=lrs.CosineAnnealingWarmRestarts(opt, 30, 2))
    return t.model


def heavy_tails():
    t = table(mlp(8, 48, 1))
    t.y = t.y + 0.4 * torch.distributions.StudentT(2.0).sample(t.y.shape)
    t.fit(optim.Adam(t.model.parameters(), 3e-3), t.batches(1500, 16), clip=5)
    return t.model


def vae():
    """The weight of the KL term is annealed in cycles."""
    nets = nn.ModuleList([mlp(64, 64, 12), mlp(6, 64, 64)])
    opt = optim.Adam(nets.parameters(), 4e-3)
    for i, (x, _) in enumerate(digits(nn.Identity()).batches(900)):
        mean, log_var = nets[0](x).chunk(2, 1)
        z = mean + (log_var / 2).exp() * torch.randn_like(mean)
        kl = (mean**2 + log_var.exp() - log_var - 1).sum() / 2
        step(opt, (bce(nets[1](z), x, reduction="sum") + min(1, i % 300 / 150) * kl) / len(x))
    return tuple(nets)


def fine_tune():
    """Pre-training, then a new head on transposed images, then everything unfrozen."""
    t = digits(cnn())
    t.fit(optim.Adam(t.model.parameters(), 3e-3), t.batches(150))
    t.x = t.x.view(-1, 8, 8).mT.flatten(1)
    t.model.requires_grad_(False)[-1] = nn.Linear(256, 10)
    opt = optim.AdamW(t.model[-1].parameters(), 3e-3)
    t.fit(opt, t.batches(100))
    opt.add_param_group({"params": t.model[:-1].requires_grad_().parameters(), "lr": 1e-3})
    t.fit(opt, t.batches(150))
    return t.model


def new_classes():
    t = digits(mlp(64, 64, 10))
    opt, x, y = optim.Adam(t.model.parameters(), 3e-3), t.x, t.y
    for count in 2, 4, 7, 10:
        t.x, t.y = x[y < count], y[y < count]
        t.fit(opt, t.batches(200))
    return t.model


def rare_classes():
    t = digits(mlp(64, 32, 10))
    keep = (t.y < 8) | (torch.rand(len(t.y)) < 0.1)
    t.x, t.y = t.x[keep], t.y[keep]
    t.loss = lambda out, y: (F.cross_entropy(out, y, reduction="none") * (1 + 9 * (y >= 8))).mean()
    t.fit(optim.NAdam(t.model.parameters(), 4e-3), t.batches(1200, 8))
    return t.model


def likelihood():
    """The loss crosses zero, and jumps whenever the predicted variance is too small."""
    t, spread = table(mlp(8, 48, 48, 1, act=nn.SiLU)), mlp(8, 16, 1)
    opt = optim.Adam([*t.model.parameters(), *spread.parameters()], 4e-3)
    for x, y in t.batches(1200):
        step(opt, -Normal(t.model(x), spread(x).exp()).log_prob(y).mean(), 10)
    return t.model, spread


def two_tasks():
    """Two tasks take turns on one body, and their losses differ greatly in size."""
    t = digits(mlp(64, 64, 11))
    opt = optim.AdamW(t.model.parameters(), 3e-3)
    for i, (x, y) in enumerate(t.batches(1000)):
        out = t.model(x)
        step(opt, t.loss(out[:, :10], y) if i % 7 else F.mse_loss(out[:, 10], x.sum(1)), 1)
    return t.model


def diffusion():
    """One noise level for each batch, so the loss swings with the level drawn."""
    model = mlp(3, 64, 64, 2, act=nn.SiLU)
    opt = optim.AdamW(model.parameters(), 4e-3)
    for angle in torch.rand(1500) * torch.pi / 2:
        noise = torch.randn(64, 2)
        noisy = angle.cos() * ring(64) + angle.sin() * noise
        step(opt, F.mse_loss(model(torch.cat([noisy, angle.expand(64, 1)], 1)), noise))
    return model


RUINED = {
    "MLP, scattered NaN cells": missing_cells,
    "MLP, scattered targets of -9999": sentinel_targets,
    "MLP, one batch of raw pixels": raw_pixels,
    "LM, one micro-batch of padding": all_padding,
    "CNN, a shard of shifted labels": shifted_labels,
    "CNN, two optimizers, a burst of static": static,
    "LM, a burst of one repeated token": repeated_token,
    "MLP, an early burst from a stuck sensor": stuck_sensor,
    "LM, a warm-up that climbs too far": lm_warm_up,
    "MLP, one cycle that peaks too high": one_cycle,
    "MLP, Adam's late spikes with a tiny epsilon": late_spike,
    "MLP, Adam's late spikes with mismatched betas": mismatched_betas,
    "MLP, fp16 with a fixed loss scale": unscaled_half,
    "CNN, fp16 overflow under GradScaler": scaled_half,
}
HEALTHY = {
    "GAN": gan,
    "WGAN with a gradient penalty": wgan,
    "REINFORCE": reinforce,
    "PPO": ppo,
    "DQN": dqn,
    "batches of one": online,
    "warm restarts": warm_restarts,
    "heavy-tailed targets": heavy_tails,
    "VAE with cyclical annealing": vae,
    "fine-tune in stages": fine_tune,
    "classes added in stages": new_classes,
    "rare classes, weighted up": rare_classes,
    "Gaussian likelihood": likelihood,
    "two tasks in turn": two_tasks,
    "diffusion": diffusion,
}
