"""Held-out trainings, model-written without sight of the rescue's rules, after those were fixed.

RUINED: f(ruined) returns the clean held-out loss before and after; f(False) is the healthy twin.
HEALTHY: f() returns the trained module or modules. The caller seeds torch's global generator.
"""

from copy import deepcopy
from functools import cache, partial

import torch
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.distributions import Categorical, Normal
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader, TensorDataset


@cache
def digit_table():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x).float() / 16, torch.tensor(y)


def digits(n, held_out=False):
    x, y = digit_table()
    rows = (
        torch.arange(n) * 5
        if held_out
        else torch.randint(359, (n,)) * 5 + torch.randint(1, 5, (n,))
    )
    return x[rows], y[rows]


def sensors(n, held_out=False):
    x = torch.randn(n, 6)
    y = x[:, :1].sin() + x[:, 1:2] * x[:, 2:3] / 2 + x[:, 3:4]
    return x, y + 0.1 * torch.randn(n, 1)


def text(n, held_out=False):
    """Sequences over 16 tokens, each token nearly always decided by the one before it."""
    hops = 3 + (torch.rand(n, 9) < 0.05).long()
    tokens = (torch.randint(16, (n, 1)) + hops.cumsum(1)) % 16
    return tokens[:, :-1], tokens[:, 1:]


def mlp(*sizes, act=nn.ReLU):
    layers = []
    for i in range(len(sizes) - 1):
        layers += [nn.Linear(sizes[i], sizes[i + 1]), act()]
    return nn.Sequential(*layers[:-1])


def cnn():
    first = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()]
    second = [nn.Conv2d(8, 12, 3, 2), nn.BatchNorm2d(12), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*first, *second, nn.Linear(48, 10))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 16), nn.Linear(16, 16)
        self.position = nn.Parameter(torch.zeros(8, 16))
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)

    def forward(self, tokens):
        mask = torch.ones(8, 8, dtype=torch.bool).triu(1)
        return self.head(self.block(self.embed(tokens) + self.position, mask)).transpose(1, 2)


def criterion(out, y):
    return (F.mse_loss if y.is_floating_point() else F.cross_entropy)(out.float(), y)


def evaluate(net, x, y):
    net.eval()
    with torch.no_grad():
        loss = criterion(net(x), y).item()
    net.train()
    return loss


def update(opt, loss):
    opt.zero_grad()
    loss.backward()
    opt.step()


def fit(net, opts, data, steps, size=32, bad=(), spoil=None, schedule=None, clip=None, micro=1):
    """The ordinary loop. At the steps in `bad`, each batch goes through `spoil`."""
    held = data(256, held_out=True)
    first = evaluate(net, *held)
    for step in range(steps):
        for _ in range(micro):
            x, y = spoil(*data(size)) if step in bad else data(size)
            (criterion(net(x), y) / micro).backward()
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        for opt in opts:
            opt.step()
            opt.zero_grad()
        if schedule:
            schedule.step()
    return first, evaluate(net, *held)


def missing_value(ruined):
    def spoil(x, y):
        x[3, 20] = torch.nan
        return x, y

    net = cnn()
    opt = optim.AdamW(net.parameters(), 5e-3)
    return fit(net, [opt], digits, 120, 16, [71] * ruined, spoil, clip=1.0, micro=2)


def wrong_units(ruined):
    net = mlp(6, 48, 48, 1)
    opt = optim.SGD(net.parameters(), 0.02, momentum=0.9)
    return fit(net, [opt], sensors, 400, 32, [233] * ruined, lambda x, y: (x, y * 1000))


def sentinels(ruined):
    net, held, (x, y) = mlp(6, 48, 1), sensors(256), sensors(4096)
    if ruined:
        y[::700] = -9999.0
    loader = DataLoader(TensorDataset(x, y), 32, shuffle=True)
    opt, first = optim.Adam(net.parameters(), 3e-3), evaluate(net, *held)
    for _ in range(3):
        for x, y in loader:
            update(opt, criterion(net(x), y))
    return first, evaluate(net, *held)


def raw_pixels(ruined):
    net = mlp(64, 48, 48, 10)
    opt = optim.SGD(net.parameters(), 0.08, momentum=0.9, nesterov=True)
    schedule = schedules.StepLR(opt, 150, 0.5)
    bad = [137, 211, 290, 347] * ruined
    return fit(net, [opt], digits, 400, 32, bad, lambda x, y: (x * 255, y.roll(1)), schedule)


def blank_images(ruined):
    net = cnn()
    opt = optim.SGD(net.parameters(), 0.08, momentum=0.9, weight_decay=5e-4)
    bad = range(170, 195) if ruined else ()
    return fit(net, [opt], digits, 200, 32, bad, lambda x, y: (x * 0, y * 0))


def repeated_token(ruined):
    net = Transformer()
    opt = optim.AdamW(net.parameters(), 1e-2, betas=(0.9, 0.95))
    bad = range(155, 190) if ruined else ()
    return fit(net, [opt], text, 200, 16, bad, lambda x, y: (x, y * 0), clip=1.0)


def offset_sensor(ruined):
    net = mlp(6, 32, 32, 1)
    body, head = optim.RMSprop(net[:4].parameters(), 3e-3), optim.SGD(net[4].parameters(), 0.02)
    bad = range(260, 275) if ruined else ()
    return fit(net, [body, head], sensors, 400, 32, bad, lambda x, y: (x, y + 273.15))


def sgd_warm_up(ruined):
    net = mlp(64, 48, 48, 10)
    opt = optim.SGD(net.parameters(), 1.5 if ruined else 0.08, momentum=0.9)
    return fit(net, [opt], digits, 450, schedule=schedules.LinearLR(opt, 0.01, total_iters=300))


def one_cycle(ruined):
    net = cnn()
    opt = optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=5e-3)
    schedule = schedules.OneCycleLR(opt, 8 if ruined else 0.2, 220, pct_start=0.7, div_factor=500)
    return fit(net, [opt], digits, 220, schedule=schedule)


def transformer_warm_up(ruined):
    net = Transformer()
    opt = optim.AdamW(net.parameters(), 1.0 if ruined else 0.01, betas=(0.9, 0.98))
    schedule = schedules.LambdaLR(opt, lambda step: min(1, (step + 1) / 170) ** 2)
    return fit(net, [opt], text, 220, 16, schedule=schedule, clip=1.0)


def late_spikes(ruined):
    """Once the classes are separated, Adam's steps turn unstable. The twin uses AMSGrad."""

    def blobs(n, held_out=False):
        y = torch.randint(10, (n,))
        return F.one_hot(y, 10) + 0.13 * torch.randn(n, 10), y

    net = mlp(10, 32, 32, 32, 32, 32, 10, act=nn.GELU)
    opt = optim.Adam(net.parameters(), 0.03, eps=1e-12, amsgrad=not ruined)
    return fit(net, [opt], blobs, 900)


def short_memory(ruined):
    """The momentum outlives the second moment, so a quiet stretch gives outsized steps."""
    net = mlp(64, 32, 32, 32, 10)
    opt = optim.Adam(net.parameters(), 5e-3, betas=(0.99, 0.9 if ruined else 0.999))
    return fit(net, [opt], digits, 800)


def half_precision(ruined, scaled):
    """A loud batch overflows fp16. A scaler guards the weights, but not BatchNorm's buffers."""
    net, held = mlp(6, 24, 24, 1), sensors(256)
    if scaled:
        net.insert(3, nn.BatchNorm1d(24))
    opt, first = optim.AdamW(net.parameters(), 5e-3), evaluate(net, *held)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    for step in range(300):
        x, y = sensors(32)
        if ruined and step == 187:
            x[:4] *= 5e4 if scaled else 5e3
        with torch.autocast("cpu", torch.float16):
            loss = criterion(net(x), y)
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
    return first, evaluate(net, *held)


def gan(kind):
    """Learns a normal distribution centred on (2, -1) with a deviation of 0.5."""
    maker, critic = mlp(4, 32, 2), mlp(2, 32, 32, 1, act=partial(nn.LeakyReLU, 0.2))
    make, judge = (optim.Adam(m.parameters(), 2e-3, (0.5, 0.9)) for m in (maker, critic))
    penalise = F.relu if kind == "hinge" else F.softplus
    for step in range(450 if kind == "wasserstein" else 350):
        real, fake = torch.randn(48, 2) / 2 + torch.tensor([2, -1]), maker(torch.randn(48, 4))
        on_real, on_fake = critic(torch.cat([real, fake.detach()])).chunk(2)
        if kind == "wasserstein":
            between = real.lerp(fake.detach(), torch.rand(48, 1)).requires_grad_()
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            update(judge, (on_fake - on_real + (slope.norm(dim=1) - 1).relu() ** 2).mean())
            if step % 3:
                continue
        else:
            margin = float(kind == "hinge")
            update(judge, (penalise(margin - on_real) + penalise(margin + on_fake)).mean())
        update(make, (F.softplus(-critic(fake)) if kind == "logistic" else -critic(fake)).mean())
    return maker, critic


def move(position, push):
    """The environment: a point on a line, rewarded for staying near zero."""
    position = (position + 0.25 * push + 0.03 * torch.randn_like(position)).clamp(-2, 2)
    return position, 1 - position[:, 0].abs()


@torch.no_grad()
def roll_out(policy, episodes):
    state, seen = torch.rand(episodes, 1) * 4 - 2, []
    for _ in range(10):
        action = Categorical(logits=policy(state)).sample()
        after, reward = move(state, action[:, None] - 1)
        seen.append((state, action, reward))
        state = after
    states, actions, returns = (torch.stack(column) for column in zip(*seen, strict=True))
    for t in reversed(range(9)):
        returns[t] += 0.9 * returns[t + 1]
    return states.flatten(0, 1), actions.flatten(), returns.flatten()


def reinforce():
    policy = mlp(1, 16, 3, act=nn.Tanh)
    opt = optim.Adam(policy.parameters(), 0.01)
    for _ in range(180):
        states, actions, returns = roll_out(policy, 4)
        log_p = Categorical(logits=policy(states)).log_prob(actions)
        update(opt, -(log_p * (returns - returns.mean())).mean())
    return policy


def ppo():
    policy, value = mlp(1, 16, 3, act=nn.Tanh), mlp(1, 32, 1)
    opt = optim.Adam([*policy.parameters(), *value.parameters()], 5e-3, eps=1e-5)
    for _ in range(25):
        states, actions, returns = roll_out(policy, 16)
        with torch.no_grad():
            old = Categorical(logits=policy(states)).log_prob(actions)
            advantage = F.layer_norm(returns - value(states)[:, 0], (160,))
        for rows in torch.cat([torch.randperm(160) for _ in range(4)]).split(40):
            now = Categorical(logits=policy(states[rows]))
            ratio = (now.log_prob(actions[rows]) - old[rows]).exp()
            gain = torch.min(ratio * advantage[rows], ratio.clamp(0.8, 1.2) * advantage[rows])
            error = F.mse_loss(value(states[rows])[:, 0], returns[rows])
            update(opt, error / 2 - (gain + 0.01 * now.entropy()).mean())
    return policy, value


def dqn():
    net, replay, state = mlp(1, 32, 32, 3), torch.empty(0, 4), None
    opt = optim.Adam(net.parameters(), 3e-3)
    for step in range(600):
        if step % 50 == 0:
            target = deepcopy(net)
        if step % 10 == 0:
            state = torch.rand(4, 1) * 4 - 2
        with torch.no_grad():
            explore = torch.rand(4) < max(0.1, 1 - step / 300)
            action = torch.where(explore, torch.randint(3, (4,)), net(state).argmax(1))
            after, reward = move(state, action[:, None] - 1)
            replay = torch.cat([replay, torch.column_stack([state, action, reward, after])])
            s, a, r, s2 = replay[torch.randint(len(replay), (32,))].split(1, 1)
            goal, state = r + 0.9 * target(s2).amax(1, keepdim=True), after
        update(opt, F.mse_loss(net(s).gather(1, a.long()), goal))
    return net


def single_examples():
    net = mlp(64, 32, 10)
    fit(net, [optim.SGD(net.parameters(), 0.04)], digits, 1500, 1)
    return net


def warm_restarts():
    net = cnn()
    opt = optim.SGD(net.parameters(), 0.25, momentum=0.9, weight_decay=1e-3)
    fit(net, [opt], digits, 280, 16, schedule=schedules.CosineAnnealingWarmRestarts(opt, 40, 2))
    return net


def cyclic_rate():
    net = Transformer()
    opt = optim.AdamW(net.parameters())
    schedule = schedules.CyclicLR(opt, 1e-4, 0.04, 30, cycle_momentum=False)
    fit(net, [opt], text, 240, 2, schedule=schedule, clip=1.0)
    return net


def curriculum():
    """Two classes, then five, then all ten: the loss jumps at each stage."""
    net = mlp(64, 48, 10)
    opt = optim.Adam(net.parameters(), 5e-3)
    for classes in [2] * 200 + [5] * 200 + [10] * 250:
        x, y = digits(96)
        update(opt, criterion(net(x[y < classes]), y[y < classes]))
    return net


def pruning():
    net = mlp(64, 64, 10)
    opt, keep = optim.Adam(net.parameters(), 0.01), torch.ones(64, 64)
    for step in range(700):
        if step in (200, 350, 500):
            size = net[0].weight.detach().abs()
            keep = size > size[size * keep > 0].quantile(0.6)
        with torch.no_grad():
            net[0].weight.mul_(keep)
        x, y = digits(32)
        update(opt, criterion(net(x), y))
    return net


def alternating_tasks():
    """One trunk, with a regression task on every seventh step whose loss is far larger."""
    net = mlp(64, 64, 11)
    opt = optim.AdamW(net.parameters(), 5e-3)
    for step in range(700):
        x, y = digits(32)
        out = net(x)
        update(opt, criterion(out[:, :10], y) if step % 7 else criterion(out[:, 10], x.sum(1) / 2))
    return net


def annealed_vae():
    encoder, decoder = mlp(64, 48, 12), mlp(6, 48, 64)
    opt = optim.Adam([*encoder.parameters(), *decoder.parameters()], 5e-3)
    for step in range(500):
        x, _ = digits(32)
        mean, log_var = encoder(x).chunk(2, 1)
        out = decoder(mean + torch.randn_like(mean) * (log_var / 2).exp())
        divergence = (mean**2 + log_var.exp() - 1 - log_var).sum() / 2
        error = 5 * F.mse_loss(out.sigmoid(), x, reduction="sum")
        update(opt, (error + min(1, step % 125 / 60) * divergence) / 32)
    return encoder, decoder


def likelihood():
    """A learned variance: the loss crosses zero, and spikes whenever the model is too sure."""
    net = mlp(6, 48, 48, 2)
    opt = optim.Adam(net.parameters(), 4e-3)
    for _ in range(700):
        x, y = sensors(16)
        mean, spread = net(x).chunk(2, 1)
        update(opt, -Normal(mean, F.softplus(spread) + 0.01).log_prob(y).mean())
    return net


def physics():
    """Solves u' = cos(3t), u(0) = 0, with Adam and then L-BFGS."""
    net, t = mlp(1, 24, 24, 1, act=nn.Tanh), torch.linspace(-1, 1, 41)[:, None].requires_grad_()

    def closure():
        net.zero_grad()
        u = net(t)
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        loss = (slope - (3 * t).cos()).square().mean() + u[20, 0] ** 2
        loss.backward()
        return loss

    adam = optim.Adam(net.parameters(), 0.01)
    polish = optim.LBFGS(net.parameters(), max_iter=8, line_search_fn="strong_wolfe")
    for opt in [adam] * 450 + [polish] * 8:
        opt.step(closure)
    return net


RUINED = {
    "CNN, one NaN pixel under accumulation": missing_value,
    "MLP, one batch of targets in the wrong units": wrong_units,
    "MLP, scattered -9999 targets in a DataLoader": sentinels,
    "MLP, scattered unscaled and misaligned batches": raw_pixels,
    "CNN, a burst of blank images": blank_images,
    "transformer, a burst of padding as targets": repeated_token,
    "MLP with two optimizers, a burst in kelvin": offset_sensor,
    "MLP, SGD warms up too far": sgd_warm_up,
    "CNN, one cycle peaks too high": one_cycle,
    "transformer, AdamW warms up too far": transformer_warm_up,
    "MLP, late Adam spikes once the data is fitted": late_spikes,
    "MLP, late Adam spikes with a short second moment": short_memory,
    "MLP, fp16 overflow without a scaler": partial(half_precision, scaled=False),
    "MLP with BatchNorm, fp16 overflow with a scaler": partial(half_precision, scaled=True),
}

HEALTHY = {
    "GAN, non-saturating": partial(gan, "logistic"),
    "GAN, hinge": partial(gan, "hinge"),
    "GAN, Wasserstein with a gradient penalty": partial(gan, "wasserstein"),
    "REINFORCE": reinforce,
    "PPO": ppo,
    "DQN with a target network": dqn,
    "MLP, batches of one": single_examples,
    "CNN, warm restarts": warm_restarts,
    "transformer, a cyclic rate and batches of two": cyclic_rate,
    "MLP, a curriculum of classes": curriculum,
    "MLP, iterative pruning": pruning,
    "MLP, alternating tasks of unlike scale": alternating_tasks,
    "VAE, cyclic KL annealing": annealed_vae,
    "MLP, Gaussian likelihood": likelihood,
    "physics-informed MLP, Adam then L-BFGS": physics,
}
