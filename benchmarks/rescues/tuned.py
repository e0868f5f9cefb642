"""Model-written trainings on which the rescue's rules were tuned.

RUINED: `f(ruined)` gives the loss on clean held-out data before and after training, and
`f(False)` is the twin without the fault. HEALTHY: `f()` gives the trained module or modules of
a sound training with an awkward loss curve. All randomness is torch's global generator's.
"""

from copy import deepcopy
from functools import cache, partial

import torch
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.distributions import Categorical, Normal, StudentT
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

RUINED, HEALTHY = {}, {}


def case(table, name):
    return lambda f: table.setdefault(name, f)


ruin, healthy = partial(case, RUINED), partial(case, HEALTHY)


@cache
def digit_table():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x, dtype=torch.float32) / 16, torch.tensor(y)


def digits(n, held_out=False):
    x, y = digit_table()
    rows = torch.arange(1400, len(x)) if held_out else torch.randint(1400, (n,))
    return x[rows], y[rows]


def sensors(n, held_out=False):
    x = torch.randn(n, 8)
    y = x[:, :1].sin() + 0.5 * x[:, 1:2] * x[:, 2:3] + x[:, 3:4]
    return x, y + 0.1 * torch.randn(n, 1)


def text(n, held_out=False):
    """Tokens that count modulo 16 in a stride which has to be read from the context."""
    tokens = (torch.randint(16, (n, 1)) + torch.randint(1, 4, (n, 1)) * torch.arange(9)) % 16
    return tokens[:, :-1].clone(), tokens[:, 1:].clone()


def mlp(n_in, n_out, width=32, act=nn.ReLU):
    hidden = [nn.Linear(n_in, width), act(), nn.Linear(width, width), act()]
    return nn.Sequential(*hidden, nn.Linear(width, n_out))


def cnn():
    layers = [nn.Unflatten(1, (1, 8, 8))]
    for a, b in (1, 8), (8, 16):
        layers += [nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 24), nn.Linear(24, 16)
        self.position = nn.Parameter(torch.randn(8, 24))
        self.block = nn.TransformerEncoderLayer(24, 2, 48, 0.0, batch_first=True)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(8)
        return self.head(self.block(self.embed(x) + self.position, mask, is_causal=True)).mT


def update(opt, loss, clip=None):
    opt.zero_grad()
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_([p for g in opt.param_groups for p in g["params"]], clip)
    opt.step()


def criterion(out, y):
    return F.mse_loss(out, y) if y.is_floating_point() else F.cross_entropy(out, y)


def stream(data, steps, size=32, at=(), fault=None):
    for step in range(steps):
        batch = data(size)
        yield fault(*batch) if step in at else batch


def fit(model, opt, batches, loss=criterion, schedule=None, clip=None):
    for x, y in batches:
        update(opt, loss(model(x), y), clip)
        if schedule:
            schedule.step()
    return model


def scorer(model, data):
    """Score the model now; return a function that gives that score and the latest one."""
    x, y = data(400, held_out=True)

    @torch.no_grad()
    def score():
        loss = criterion(model.eval()(x), y).item()
        model.train()
        return loss

    first = score()
    return lambda: (first, score())


def scored_fit(model, data, opt, batches, **options):
    result = scorer(model, data)
    fit(model, opt, batches, **options)
    return result()


@ruin("MLP, one NaN row in a DataLoader")
def nan_row(ruined):
    model, (x, y) = mlp(64, 10), digits(9600)
    if ruined:
        x[5555, 20] = torch.nan
    loader = DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True)
    return scored_fit(model, digits, optim.AdamW(model.parameters(), 3e-3), loader, clip=1.0)


@ruin("MLP, scattered targets in the wrong units")
def wrong_units(ruined):
    model, at = mlp(8, 1), (140, 263, 391) if ruined else ()
    opt = optim.SGD(model.parameters(), 0.02, momentum=0.9)
    return scored_fit(model, sensors, opt, stream(sensors, 450, 32, at, lambda x, y: (x, y * 100)))


@ruin("CNN, missing pixels stored as -9999")
def sentinel_pixels(ruined):
    def fault(x, y):
        return x.masked_fill(torch.rand_like(x) < 0.02, -9999), y

    model, at = cnn(), (85, 152, 214) if ruined else ()
    opt = optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True)
    return scored_fit(model, digits, opt, stream(digits, 250, 32, at, fault))


@ruin("transformer, all-padding micro-batches under accumulation")
def all_padding(ruined):
    model = Transformer()
    opt, result = optim.AdamW(model.parameters(), 1e-2), scorer(model, text)
    for step, (x, y) in enumerate(stream(text, 300, 8)):
        mask = torch.arange(8) < torch.randint(5, 9, (8, 1))
        if ruined and step in (130, 221):
            mask[:] = False
        loss = (F.cross_entropy(model(x), y, reduction="none") * mask).sum() / mask.sum()
        (loss / 2).backward()
        if step % 2:
            opt.step()
            opt.zero_grad()
    return result()


@ruin("CNN, a shard with labels off by one")
def shifted_labels(ruined):
    model, at = cnn(), range(220, 242) if ruined else ()
    batches = stream(digits, 250, 32, at, lambda x, y: (x, (y + 1) % 10))
    return scored_fit(model, digits, optim.Adam(model.parameters(), 5e-3), batches)


@ruin("transformer, a burst of one repeated token")
def repeated_token(ruined):
    model, at = Transformer(), range(195, 230) if ruined else ()
    opt = optim.AdamW(model.parameters(), 1e-2, betas=(0.9, 0.95))
    schedule = lr_scheduler.LinearLR(opt, 1.0, 0.3, 235)
    batches = stream(text, 235, 16, at, lambda x, y: (x * 0, y * 0))
    return scored_fit(model, text, opt, batches, schedule=schedule, clip=1.0)


@ruin("MLP with two optimizers, a gauge stuck at full scale")
def stuck_gauge(ruined):
    model, at = mlp(8, 1), range(330, 375) if ruined else ()
    opts = optim.RMSprop(model[:4].parameters(), 3e-3), optim.SGD(model[4].parameters(), 0.01)
    result = scorer(model, sensors)
    for x, y in stream(sensors, 400, 32, at, lambda x, y: (x, torch.full_like(y, 50))):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for opt in opts:
            opt.step()
    return result()


@ruin("MLP, an SGD warm-up that climbs too far")
def sgd_warm_up(ruined):
    model = mlp(64, 10)
    opt = optim.SGD(model.parameters(), 1.5 if ruined else 0.1, momentum=0.9)
    schedule = lr_scheduler.LinearLR(opt, 0.01, 1.0, 400)
    return scored_fit(model, digits, opt, stream(digits, 500), schedule=schedule)


@ruin("CNN, a geometric warm-up that climbs too far")
def geometric_warm_up(ruined):
    model, climb = cnn(), 2000 if ruined else 10
    opt = optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05)
    schedule = lr_scheduler.LambdaLR(opt, lambda step: climb ** min(step / 200, 1))
    return scored_fit(model, digits, opt, stream(digits, 260), schedule=schedule)


@ruin("transformer, a one-cycle warm-up that climbs too far")
def one_cycle_warm_up(ruined):
    model = Transformer()
    opt = optim.AdamW(model.parameters())
    peak = 0.6 if ruined else 0.02
    schedule = lr_scheduler.OneCycleLR(opt, peak, 260, pct_start=0.6, div_factor=100)
    return scored_fit(model, text, opt, stream(text, 260, 16), schedule=schedule, clip=1.0)


@ruin("MLP, Adam's late spikes once the task is solved")
def solved_task(ruined):
    def bit_counts(n, held_out=False):
        bits = torch.randint(2, (n, 8))
        return bits * 2.0 - 1, bits[:, :4].sum(1)

    model = mlp(8, 5)
    opt = optim.Adam(model.parameters(), 0.01, (0.99, 0.9 if ruined else 0.999))
    return scored_fit(model, bit_counts, opt, stream(bit_counts, 600, 64))


@ruin("transformer, Adam's late blow-up with a short second moment")
def short_second_moment(ruined):
    model = Transformer()
    opt = optim.Adam(model.parameters(), 0.02, (0.95, 0.5 if ruined else 0.99), eps=1e-12)
    return scored_fit(model, text, opt, stream(text, 500, 16))


def fit_half(model, data, opt, batches, scaler):
    result = scorer(model, data)
    for x, y in batches:
        opt.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = criterion(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
    return result()


@ruin("MLP, fp16 gradients overflow without a scaler")
def half_unscaled(ruined):
    model, at = mlp(8, 1), (180, 290) if ruined else ()
    batches = stream(sensors, 350, 16, at, lambda x, y: (x * 500, y))
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    return fit_half(model, sensors, optim.Adam(model.parameters(), 5e-3), batches, scaler)


@ruin("MLP, fp16 overflow reaches BatchNorm behind a scaler")
def half_scaled(ruined):
    model, at = mlp(64, 10).insert(1, nn.BatchNorm1d(32)), (170,) if ruined else ()
    batches = stream(digits, 250, 16, at, lambda x, y: (x * 65535, y))
    opt = optim.SGD(model.parameters(), 0.03, momentum=0.9)
    return fit_half(model, digits, opt, batches, torch.amp.GradScaler("cpu"))


def clusters(n):
    return torch.randint(2, (n, 2)) * 2 - 1 + 0.2 * torch.randn(n, 2)


@healthy("GAN, non-saturating")
def gan():
    maker, critic = mlp(4, 2), mlp(2, 1)
    opt_m, opt_c = (optim.Adam(m.parameters(), 2e-3, (0.5, 0.999)) for m in (maker, critic))
    for _ in range(800):
        real, fake = clusters(64), maker(torch.randn(64, 4))
        update(opt_c, (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean())
        update(opt_m, F.softplus(-critic(fake)).mean())
    return maker, critic


@healthy("GAN, Wasserstein with a gradient penalty")
def wgan():
    maker, critic = mlp(4, 2), mlp(2, 1)
    opt_m, opt_c = (optim.Adam(m.parameters(), 2e-3, (0.0, 0.9)) for m in (maker, critic))
    for step in range(720):
        real, fake = clusters(64), maker(torch.randn(64, 4)).detach()
        mix = real.lerp(fake, torch.rand(64, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mix).sum(), mix, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        update(opt_c, (critic(fake) - critic(real)).mean() + 0.1 * penalty)
        if step % 3 == 2:
            update(opt_m, -critic(maker(torch.randn(64, 4))).mean())
    return maker, critic


def corridor(act, n=16):
    """Walk 12 steps left or right from cell 0; each arrival at cell 5 pays 1 and restarts."""
    cell, steps = torch.zeros(n, dtype=torch.long), []
    for _ in range(12):
        state = torch.eye(6)[cell]
        with torch.no_grad():
            action = act(state)
        cell = (cell + 2 * action - 1).clamp(min=0)
        steps.append((state, action, (cell == 5).float(), torch.eye(6)[cell % 5]))
        cell = cell % 5
    return [torch.stack(column) for column in zip(*steps, strict=True)]


def on_policy(policy):
    state, action, gain, _ = corridor(lambda s: policy(s).softmax(1).multinomial(1)[:, 0])
    for t in reversed(range(11)):
        gain[t] += 0.9 * gain[t + 1]
    return state, action, gain


@healthy("REINFORCE, sparse rewards")
def reinforce():
    policy = mlp(6, 2)
    opt = optim.Adam(policy.parameters(), 2e-3)
    for _ in range(200):
        state, action, gain = on_policy(policy)
        update(opt, -(Categorical(logits=policy(state)).log_prob(action) * gain).mean())
    return policy


@healthy("PPO, several epochs on each rollout")
def ppo():
    policy, value = mlp(6, 2, act=nn.Tanh), mlp(6, 1, act=nn.Tanh)
    opt = optim.Adam([*policy.parameters(), *value.parameters()], 2e-3)
    for _ in range(50):
        state, action, gain = on_policy(policy)
        with torch.no_grad():
            old = Categorical(logits=policy(state)).log_prob(action)
            edge = gain - value(state)[..., 0]
            edge = (edge - edge.mean()) / (edge.std() + 1e-8)
        for _ in range(6):
            choice = Categorical(logits=policy(state))
            ratio = (choice.log_prob(action) - old).exp()
            loss = -torch.min(ratio * edge, ratio.clamp(0.8, 1.2) * edge) - 0.01 * choice.entropy()
            update(opt, loss.mean() + 0.5 * F.mse_loss(value(state)[..., 0], gain), clip=0.5)
    return policy, value


@healthy("DQN, replay and a target network")
def dqn():
    def explore(state):
        return torch.where(torch.rand(16) < 1 - step / 700, torch.randint(2, (16,)), greedy(state))

    def greedy(state):
        return q(state).argmax(1)

    q, replay = mlp(6, 2), []
    opt = optim.Adam(q.parameters(), 3e-3)
    for step in range(600):
        if step % 50 == 0:
            target = deepcopy(q).requires_grad_(False)
            replay.append(corridor(explore))
            memory = [torch.cat(column).flatten(0, 1) for column in zip(*replay, strict=True)]
        rows = torch.randint(len(memory[0]), (32,))
        state, action, reward, after = (column[rows] for column in memory)
        goal = reward + 0.9 * target(after).amax(1)
        update(opt, F.smooth_l1_loss(q(state)[torch.arange(32), action], goal))
    return q


@healthy("MLP, batches of one")
def batches_of_one():
    model = mlp(64, 10)
    return fit(model, optim.SGD(model.parameters(), 0.03), stream(digits, 1500, 1))


@healthy("CNN, warm restarts")
def warm_restarts():
    model = cnn()
    opt = optim.SGD(model.parameters(), 0.3, momentum=0.9, weight_decay=5e-4)
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(opt, 50, 2)
    return fit(model, opt, stream(digits, 350), schedule=schedule)


@healthy("MLP, heavy-tailed noise in the targets")
def heavy_tails():
    model, noise = mlp(8, 1), StudentT(2.0, 0.0, 0.3)
    batches = ((x, y + noise.sample(y.shape)) for x, y in stream(sensors, 800, 16))
    return fit(model, optim.Adam(model.parameters(), 3e-3), batches, clip=5.0)


@healthy("MLP, a curriculum that adds classes")
def curriculum():
    model = mlp(64, 10)
    stages = ((top, *digits(96)) for top in (2, 5, 10) for _ in range(200))
    batches = ((x[y < top], y[y < top]) for top, x, y in stages)
    return fit(model, optim.Adam(model.parameters(), 3e-3), batches)


@healthy("MLP, a Gaussian likelihood that crosses zero")
def likelihood():
    def loss(out, y):
        return -Normal(out[:, :1], out[:, 1:].exp()).log_prob(y).mean()

    model = mlp(8, 2)
    return fit(model, optim.Adam(model.parameters(), 5e-3), stream(sensors, 800), loss)


@healthy("VAE, cyclical KL annealing")
def vae():
    encoder, decoder = mlp(64, 8), mlp(4, 64)
    opt = optim.Adam([*encoder.parameters(), *decoder.parameters()], 5e-3)
    for step, (x, _) in enumerate(stream(digits, 600)):
        mean, log_var = encoder(x).chunk(2, 1)
        out = decoder(mean + (log_var / 2).exp() * torch.randn_like(mean))
        kl = (mean.square() + log_var.exp() - 1 - log_var).sum() / 2
        update(opt, (4 * (out - x).square().sum() + min(step % 200 / 50, 1) * kl) / len(x))
    return encoder, decoder


@healthy("diffusion, one noise level for each batch")
def diffusion():
    model = mlp(3, 2, 64, nn.SiLU)
    opt = optim.AdamW(model.parameters(), 5e-3)
    for _ in range(800):
        t, noise = torch.rand(1).expand(64, 1), torch.randn(64, 2)
        x = (1 - t).sqrt() * clusters(64) + t.sqrt() * noise
        update(opt, F.mse_loss(model(torch.cat([x, t], 1)), noise))
    return model


@healthy("transformer, summed loss over batches of uneven size")
def uneven_batches():
    model = Transformer()
    batches = (text(int(2 ** (1 + 5 * torch.rand(())))) for _ in range(300))
    loss = partial(F.cross_entropy, reduction="sum")
    return fit(model, optim.AdamW(model.parameters(), 5e-3), batches, loss)


@healthy("CNN, mixup on a tenth of the batches")
def mixup():
    model = cnn()
    opt = optim.RAdam(model.parameters(), 2e-2)
    for x, y in stream(digits, 350):
        y, share = F.one_hot(y, 10).float(), torch.rand(())
        if torch.rand(()) < 0.1:
            x, y = x.lerp(x.flip(0), share), y.lerp(y.flip(0), share)
        update(opt, F.cross_entropy(model(x), y))
    return model


@healthy("MLP, magnitude pruning in rounds")
def pruning():
    model = mlp(64, 10, 64)
    opt = optim.Adam(model.parameters(), 5e-3)
    weights = [layer.weight.detach() for layer in model[::2]]
    for sparsity in 0.0, 0.6, 0.85:
        masks = [w.abs() >= w.abs().quantile(sparsity) for w in weights]
        for batch in stream(digits, 220):
            fit(model, opt, [batch])
            for weight, mask in zip(weights, masks, strict=True):
                weight.mul_(mask)
    return model
