"""Loops as people write them. Each takes a factor for its rates, and returns what it trained."""

import copy
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from torch.utils.checkpoint import checkpoint

from recording.loops import X, Y, batches, loss_fn, mlp

HABITS, STEPS, VALIDATIONS = {}, 12, []


def habit(function):
    def seeded(k=1.0):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return function(k)

    HABITS[function.__name__] = seeded
    return seeded


def descend(opt, loss):
    opt.zero_grad()
    loss.backward()
    opt.step()


def simply(model, opt, loss=loss_fn):
    for batch in batches(STEPS):
        descend(opt, loss(model, batch))
    return [model]


@habit
def prefetches_accumulates_and_sets_the_rate(k):
    model, drawn = mlp(), batches(100)
    opt = torch.optim.AdamW(model.parameters(), 0.01 * k)
    x, y = next(drawn)
    for step in range(STEPS):
        for group in opt.param_groups:
            group["lr"] = 0.01 * k * min(1, (step + 1) / 5)
        if step % 4 == 0:
            model.eval()
            with torch.no_grad():
                F.cross_entropy(model(-X[:20]), Y[:20]).item()
            model.train()
        for _ in range(3):
            loss = F.cross_entropy(model(x), y) / 3
            x, y = next(drawn)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        opt.step()
        opt.zero_grad(set_to_none=True)
    return [model]


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 4), nn.Linear(2, 6)
        self.weight, self.prior = 0.0, nn.Parameter(torch.zeros(2))

    def loss(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
        prior = torch.distributions.Normal(self.prior, 1.0)
        divergence = torch.distributions.kl_divergence(posterior, prior).mean()
        return F.mse_loss(self.decoder(posterior.rsample()), x) + self.weight * divergence


@habit
def loss_in_another_method(k):
    model = VAE()
    opt = torch.optim.Adam(model.parameters(), 0.01 * k)
    for x, _ in batches(STEPS):
        model.weight += 0.1
        descend(opt, model.loss(x))
    return [model]


@habit
def gan_with_a_gradient_penalty(k):
    maker, critic = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6)), mlp()
    opts = [torch.optim.Adam(m.parameters(), 0.01 * k, (0.5, 0.9)) for m in (maker, critic)]
    for step, (real, _) in enumerate(batches(STEPS)):
        fake, share = maker(torch.randn(16, 3)), torch.Tensor(np.random.random((16, 1)))
        mixed = (share * real + (1 - share) * fake.data).requires_grad_(True)
        scores = critic(mixed)
        (slope,) = torch.autograd.grad(scores, mixed, torch.ones_like(scores), create_graph=True)
        penalty = (slope.norm(2, dim=1) - 1).square().mean()
        descend(opts[1], critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty)
        if step % 3 == 0:
            descend(opts[0], -critic(maker(torch.randn(16, 3))).mean())
    return [maker, critic]


@habit
def gan_with_two_passes_and_clamped_weights(k):
    maker, critic = nn.Linear(3, 6), nn.Sequential(nn.utils.spectral_norm(nn.Linear(6, 1)))
    opts = [torch.optim.RMSprop(m.parameters(), 0.01 * k) for m in (maker, critic)]
    for real, _ in batches(STEPS):
        critic.zero_grad()
        label = torch.full((16, 1), 1.0)
        F.binary_cross_entropy_with_logits(critic(real), label).backward()
        fake = maker(torch.randn(16, 3))
        F.binary_cross_entropy_with_logits(critic(fake.detach()), label.fill_(0)).backward()
        opts[1].step()
        for param in critic.parameters():
            param.data.clamp_(-0.3, 0.3)
        maker.zero_grad()
        F.binary_cross_entropy_with_logits(critic(fake), label.fill_(1)).backward()
        opts[0].step()
    return [maker, critic]


@habit
def muon_beside_adamw(k):
    model = mlp()
    matrices, rest = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    opts = torch.optim.Muon(matrices, 0.02 * k), torch.optim.AdamW(rest, 0.003 * k)
    for step, batch in enumerate(batches(STEPS)):
        loss_fn(model, batch).backward()
        opts[0].param_groups[0]["momentum"] = 0.85 + 0.005 * step
        for opt in opts:
            opt.step()
        model.zero_grad()
    return [model]


@habit
def no_optimizer(k):
    model = mlp()
    for batch in batches(STEPS):
        model.zero_grad()
        loss_fn(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for param in model.parameters():
            param.data.add_(param.grad, alpha=-0.5 * k)
    return [model]


@habit
def no_module(k):
    table, weights = torch.randn(2, 6), torch.randn(6, 2) * 0.1
    for tensor in (table, weights):
        tensor.requires_grad = True
    for step, (x, y) in enumerate(batches(STEPS)):
        loss = F.cross_entropy((x + table[y]).tanh() @ weights, y)
        for tensor in (table, weights):
            tensor.grad = None
        loss.backward()
        for tensor in (table, weights):
            tensor.data += -(0.1 if step < 6 else 0.01) * k * tensor.grad
    return [table, weights]


@habit
def momentum_by_hand(k):
    weights = torch.zeros(6, 2, requires_grad=True)
    velocity = torch.zeros(6, 2)
    for x, y in batches(STEPS):
        (slope,) = torch.autograd.grad(F.cross_entropy(x @ weights, y), [weights])
        velocity = 0.9 * velocity + slope
        with torch.no_grad():
            weights -= 0.1 * k * velocity
    return [weights]


@habit
def new_weights_each_step(k):
    weights = torch.zeros(6, 2, requires_grad=True)
    for x, y in batches(STEPS):
        F.cross_entropy(x @ weights, y).backward()
        weights = (weights - 0.1 * k * weights.grad).detach().requires_grad_()
    return [weights]


@habit
def writes_through_views(k):
    model = mlp()
    nn.init.orthogonal_(model[0].weight)
    opt = torch.optim.SGD(model.parameters(), 0.1 * k)
    for batch in batches(STEPS):
        descend(opt, loss_fn(model, batch))
        with torch.no_grad():
            model[0].weight[0].zero_()
    return [model]


def with_a_closure(model, opt, steps=STEPS):
    for batch in batches(steps):

        def closure(batch=batch):
            opt.zero_grad()
            (loss := loss_fn(model, batch)).backward()
            return loss

        opt.step(closure)
    return [model]


@habit
def closure(k):
    return with_a_closure(model := mlp(), torch.optim.Adam(model.parameters(), 0.01 * k))


@habit
def lbfgs(k):
    model = mlp().eval()
    return with_a_closure(model, torch.optim.LBFGS(model.parameters(), 0.2 * k, max_iter=3))


@habit
def lbfgs_with_a_line_search_on_an_image(k):
    network, image = mlp().eval().requires_grad_(False), X.clone().requires_grad_()
    opt = torch.optim.LBFGS([image], k, max_iter=2, line_search_fn="strong_wolfe")

    def closure():
        opt.zero_grad()
        (loss := loss_fn(network, (image, Y)) + image.square().mean()).backward()
        return loss

    for _ in range(STEPS):
        opt.step(closure)
    return [image]


class Centred(torch.optim.Adam):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.grad -= param.grad.mean()
        self.count = getattr(self, "count", 0) + 1
        return super().step(closure)


@habit
def optimizer_subclass(k):
    torch.optim.Adam([torch.zeros(1)])  # so that torch has wrapped both classes' steps
    return simply(model := mlp(), Centred(model.parameters(), 0.01 * k))


class Sharp(torch.optim.Optimizer):
    """An optimizer around another, with two steps of its own."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.inner = torch.optim.SGD(self.param_groups, lr, momentum=0.9)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def climb(self):
        for param in self.param_groups[0]["params"]:
            self.state[param]["old"] = param.data.clone()
            param.add_(param.grad * 0.05)
        self.zero_grad()

    @torch.no_grad()
    def come_back(self):
        for param in self.param_groups[0]["params"]:
            param.data = self.state[param]["old"]
        self.inner.step()
        self.zero_grad()


@habit
def sharpness_aware(k):
    opt = Sharp((model := mlp()).parameters(), 0.1 * k)
    for batch in batches(STEPS):
        loss_fn(model, batch).backward()
        opt.climb()
        loss_fn(model, batch).backward()
        opt.come_back()
    return [model]


@habit
def recurrent_state(k):
    model = nn.ModuleList([nn.LSTM(6, 5), nn.Linear(5, 2)])
    opt, state = torch.optim.Adam(model.parameters(), 0.01 * k), None
    for step, (x, y) in enumerate(batches(STEPS)):
        state = None if step % 7 == 0 else tuple(each.detach() for each in state)
        out, state = model[0](x.view(4, 4, 6), state)
        descend(opt, F.cross_entropy(model[1](out).view(-1, 2), y))
    return [model]


@habit
def teacher_and_average(k):
    model, teacher = mlp(), mlp().eval()
    average, opt = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.3 * k)
    for x, _ in batches(STEPS):
        with torch.no_grad():
            target = (teacher(x) + average(x)).softmax(1)
        descend(opt, F.cross_entropy(model(x), target))
        for mean, param in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.mul_(0.7).add_(param.data, alpha=0.3)
    return [model]


@habit
def target_network(k):
    model, target = mlp(), mlp()
    opt = torch.optim.Adam(model.parameters(), 0.03 * k)
    for step, (x, y) in enumerate(batches(STEPS)):
        future, goes_on = torch.zeros(16), x[:, 0] > -1
        with torch.no_grad():
            future[goes_on] = target(x[goes_on].flip(1)).max(1).values
        descend(opt, F.smooth_l1_loss(model(x).gather(1, y[:, None]), (1 + future / 2)[:, None]))
        if step % 4 == 3:
            target.load_state_dict(model.state_dict())
    return [model]


@habit
def torchs_averaged_model(k):
    model = mlp()
    swa = torch.optim.swa_utils
    average = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.6))
    opt = torch.optim.SGD(model.parameters(), 0.3 * k)
    for x, y in batches(STEPS):
        descend(opt, loss_fn(model, (x, y)) + F.mse_loss(model(x), average(x).detach()))
        average.update_parameters(model)
    return [model]


@habit
def indexes_with_numpy(k):
    def picked(model, batch):
        rows = np.random.permutation(16)[:8]
        return F.cross_entropy(model(batch[0])[rows], batch[1][rows])

    return simply(model := mlp(), torch.optim.SGD(model.parameters(), 0.1 * k), picked)


@habit
def mixup(k):
    def mixed(model, batch):
        share, order = np.random.beta(1, 1), torch.randperm(16)
        out = model(share * batch[0] + (1 - share) * batch[0][order])
        losses = F.cross_entropy(out, batch[1]), F.cross_entropy(out, batch[1][order])
        return share * losses[0] + (1 - share) * losses[1]

    return simply(model := mlp(), torch.optim.SGD(model.parameters(), 0.1 * k, 0.9), mixed)


@habit
def adversarial_examples(k):
    def attacked(model, batch):
        x = batch[0].clone()
        for _ in range(2):
            x.requires_grad_()
            (slope,) = torch.autograd.grad(loss_fn(model, (x, batch[1])), [x])
            x = x.detach() + 0.05 * slope.sign()
        return loss_fn(model, (x, batch[1]))

    return simply(model := mlp(), torch.optim.SGD(model.parameters(), 0.1 * k), attacked)


def scaled(k, **options):
    model = mlp()
    opt = torch.optim.AdamW(model.parameters(), 0.05 * k, **options)
    scaler = torch.amp.GradScaler("cpu", 2.0**19, growth_interval=2)
    for batch in batches(STEPS):
        with torch.autocast("cpu", torch.float16):
            loss = loss_fn(model, batch) + loss_fn(model, batch)
        scaler.scale(loss).backward()
        if not options:
            scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    return [model]


@habit
def autocast_and_a_scaler(k):
    return scaled(k)


@habit
def fused_under_a_scaler(k):
    return scaled(k, fused=True)


@habit
def gradient_checkpointing(k):
    def loss(model, batch):
        hidden = checkpoint(
            lambda x: model[2](model[1](model[0](x))), batch[0], use_reentrant=False
        )
        return F.cross_entropy(checkpoint(model[3], hidden, use_reentrant=True), batch[1])

    return simply(model := mlp(), torch.optim.Adam(model.parameters(), 0.01 * k), loss)


@habit
def thawed_midway(k):
    model = mlp()
    model[0].requires_grad_(False)
    opt = torch.optim.Adam(model[3].parameters(), 0.01 * k)
    for step, batch in enumerate(batches(STEPS)):
        if step == 5:
            model[0].requires_grad_(True)
            opt.add_param_group({"params": model[0].parameters(), "lr": 0.001 * k})
        descend(opt, loss_fn(model, batch))
    return [model]


@habit
def a_second_phase_with_a_new_optimizer(k):
    model = mlp()
    for rate, part in (0.03, model[3]), (0.003, model):
        opt = torch.optim.Adam(part.parameters(), rate * k)
        for batch in batches(STEPS // 2):
            model.zero_grad()
            descend(opt, loss_fn(model, batch))
    return [model]


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.temperature, self.options, self.calls = mlp(), 1.0, {"shift": 0}, 0

    def forward(self, x):
        self.calls += 1
        self.hidden = self.net[0](x + self.options["shift"] + random.random() / self.calls)
        return self.net[1:](self.hidden) / self.temperature


@habit
def plain_attributes(k):
    opt = torch.optim.Adam((model := Annealed()).parameters(), 0.01 * k)
    for step, batch in enumerate(batches(STEPS)):
        model.temperature, model.net[2].p = 1 + step / 4, 0.05 * (step % 3)
        model.options["shift"] += 0.1
        descend(opt, loss_fn(model, batch) + model.hidden.abs().mean())
    return [model]


@habit
def hooks_and_a_custom_function(k):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.view_as(x))
        backward = staticmethod(lambda context, slope: -0.5 * slope)

    def loss(model, batch):
        return loss_fn(model, batch) + Reversed.apply(seen["hidden"]).square().mean()

    model, seen = mlp(), {}
    model[1].register_forward_hook(lambda layer, inputs, out: seen.update(hidden=out))
    model[3].weight.register_hook(lambda slope: slope.clamp(-0.01, 0.01))
    return simply(model, torch.optim.SGD(model.parameters(), 0.1 * k), loss)


@habit
def epochs_of_a_loader_with_validation(k):
    model = nn.Sequential(nn.BatchNorm1d(6), mlp())
    opt = torch.optim.SGD(model.parameters(), 0.1 * k, 0.9)
    scheduler, criterion = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5), nn.CrossEntropyLoss()
    train = data.DataLoader(data.TensorDataset(X[:40], Y[:40]), 12, shuffle=True)
    valid = data.DataLoader(data.TensorDataset(X[40:], Y[40:]), 10)
    VALIDATIONS.clear()
    for _ in range(STEPS // 4):
        model.train()
        for x, y in train:
            descend(opt, criterion(model(x), y))
        model.eval()
        with torch.no_grad():
            total = sum(criterion(model(x), y).item() * len(x) for x, y in valid)
        VALIDATIONS.append(total / 24)
        scheduler.step()
    return [model]


@habit
def lazy_layers_sparse_gradients_and_a_generator(k):
    model = nn.ModuleList([nn.Embedding(2, 6, sparse=True), nn.LazyLinear(2)])
    model[1](X)
    opt, own = torch.optim.SGD(model.parameters(), 0.1 * k), torch.Generator().manual_seed(1)

    def loss(model, batch):
        hidden = model[0](batch[1]) * batch[0]
        return F.cross_entropy(
            model[1](hidden * hidden.sigmoid().detach().bernoulli(generator=own)), batch[1]
        )

    return simply(model, opt, loss)


@habit
def functional_transforms(k):
    model = mlp().eval()
    opt = torch.optim.SGD(model.parameters(), 0.1 * k)

    def loss(params, x, y):
        return F.cross_entropy(torch.func.functional_call(model, params, x), y)

    for x, y in batches(STEPS):
        params = dict(model.named_parameters())
        slopes = torch.func.grad(loss)(params, x[:8], y[:8])
        adapted = {name: param - 0.1 * slopes[name] for name, param in params.items()}
        descend(opt, loss(adapted, x[8:], y[8:]))
    return [model]


@habit
def inner_steps_on_a_copy(k):
    def loss(model, batch):
        twin = copy.copy(model)
        twin._parameters = {name: each.clone() for name, each in model._parameters.items()}
        slopes = torch.autograd.grad(loss_fn(twin, batch), [*twin.parameters()], create_graph=True)
        for name, slope in zip(list(twin._parameters), slopes, strict=True):
            twin._parameters[name] = twin._parameters[name] - 0.1 * slope
        return loss_fn(twin, batch)

    return simply(model := nn.Linear(6, 2), torch.optim.Adam(model.parameters(), 0.01 * k), loss)
