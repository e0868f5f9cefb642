"""Pretrained parts, adapters, compiled modules, and steps that the user takes."""

import copy
import gc
import inspect
import itertools
import sys
import zipfile

import numpy as np
import pytest
import pytorch_optimizer
import safetensors.torch
import schedulefree
import torch
from helpers import refuses
from real_tasks import (
    TOKENS,
    HeadFirst,
    X,
    Y,
    classifier,
    flat,
    in_order,
    plain_loop,
    run_of,
    seeded,
)
from torch import nn
from torch.nn import functional as F

import optexplore as ox

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*with create_graph=True")


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def test_layers_that_arrive_in_eval_mode_are_named_and_can_be_chosen():
    model = nn.Sequential(nn.Sequential(nn.Dropout(1.0)).eval(), classifier())
    with pytest.warns(match=r"fixed: 0\. .*layer_modes='train'"):
        unsaid = run_of(ox.Task(model, (X, Y)), 1)
    kept, woken = (run_of(ox.Task(model, (X, Y), layer_modes=m), 1) for m in ("keep", "train"))
    assert (
        unsaid.history.loss[0]
        == kept.history.loss[0]
        == pytest.approx(loss_fn(model, (X, Y)).item())
    )
    assert woken.history.loss[0] == pytest.approx(loss_fn(model, (0 * X, Y)).item())


def test_a_loss_of_the_original_model_is_refused_before_any_gradient_lands():
    model = classifier()

    def step_fn(_, opt, batches):
        return opt.backward_step(loss_fn(model, batches[0]))

    for made, options in (
        (model, {"loss_fn": lambda _, b: loss_fn(model, b)}),
        (classifier, {"loss_fn": lambda _, b: loss_fn(model, b)}),
        (lambda: model, {"loss_fn": lambda m, b: loss_fn(m, b) + model[0].weight.norm()}),
        (model, {"step_fn": step_fn}),
    ):
        task = ox.Task(made, (X, Y), **options)
        uses = [lambda t: run_of(t, 5), lambda t: ox.sweep(t, grid={"lr": [1, 2, 3]}), ox.lr_find]
        for use in uses + [ox.landscape] * ("loss_fn" in options):
            with refuses("uses your original model"):
                use(task)
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_parameter_from_outside_the_model_trains_or_is_refused(make):
    loose = make(torch.ones(3))

    def scaled(model, batch):
        return F.cross_entropy(loose * model(batch[0]), batch[1])

    def step_fn(model, opt, batches, others=()):
        (loss := scaled(model, batches[0])).backward()
        for each in (opt, *others):
            each.step()
        return loss

    for use in (lambda t: run_of(t, 1), lambda t: ox.sweep(t, grid={"lr": [1, 2, 3]})):
        with refuses(r"never train \(their shapes: \(3,\)"):
            use(ox.Task(classifier(), (X, Y), loss_fn=scaled))
    assert loose.grad is None
    if make is nn.Parameter:
        with refuses("never train"):
            run_of(ox.Task(classifier(), (X, Y), step_fn=step_fn), 1)
    second = [torch.optim.SGD([loose], 0.1)]
    run_of(ox.Task(classifier(), (X, Y), step_fn=lambda *given: step_fn(*given, second)), 1)
    assert (loose != 1).all()


def test_lasting_inputs_to_differentiate_by_are_not_parameters():
    points = X.clone().requires_grad_()

    def slope(model, _):
        return (
            torch.autograd.grad(model(points).sum(), points, create_graph=True)[0].square().mean()
        )

    run = run_of(ox.Task(classifier(), in_order(X, Y), loss_fn=slope), 2)
    assert run.history.loss.tolist() == plain_loop(classifier(), [None] * 2, slope)[1]


def test_lazy_layers_work_in_every_probe():
    task = ox.Task(nn.Sequential(nn.LazyLinear(5), nn.Tanh(), nn.LazyLinear(3)), (X, Y))
    first = ox.Run(task, "sgd", 1, device="cpu").advance().history.loss[0]
    assert ox.lr_find(task, seeds=1, steps=20).losses[0, 0] == pytest.approx(first, rel=1e-4)
    assert (
        ox.landscape(task, size=3).loss[1, 1] == pytest.approx(first)
        and ox.sharpness(task).converged
    )


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(nn.Linear(4, 4000), nn.Linear(4000, 3)).requires_grad_(False)
        self.down, self.up = nn.Linear(4, 2, bias=False), nn.Linear(2, 3, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_an_adapter_has_a_landscape_from_the_start():
    land = ox.landscape(ox.Task(seeded(Adapted), (X, Y)), size=5)
    assert np.ptp(land.loss) > 0.01


def test_frozen_weights_are_shared_left_out_and_checked(tmp_path):
    places = set()

    def noting(model, batch):
        places.add(model.base[0].weight.data_ptr())
        return loss_fn(model, batch)

    model = seeded(Adapted)
    task = ox.Task(model, in_order(X, Y), loss_fn=noting)
    run = run_of(task, 6)
    forks = [run.fork(at=2).advance(), run.fork().fork(at=1, lr=0.3).advance()]
    ox.landscape(run, "pca", 3), ox.sharpness(run), ox.lr_find(run, steps=20), ox.line(*forks, 3)
    assert places == {run.model.base[0].weight.data_ptr()} != {model.base[0].weight.data_ptr()}
    assert all(s.size < 1000 for s in run.timeline.snapshots[1:])

    run.save(tmp_path / "small", frozen=False), run.save(tmp_path / "whole")
    with zipfile.ZipFile(tmp_path / "small") as archive:
        files = [name for name in archive.namelist() if name.endswith(".safetensors")]
        names = [name for file in files for name in safetensors.torch.load(archive.read(file))]
        assert names and not any("base" in name for name in names)
    loaded = ox.Run.load(tmp_path / "small", task, device="cpu")
    assert torch.equal(flat(loaded.fork(at=1).advance().model), flat(run.model))
    model.base[1].weight[0, 0] += 1e-9
    with refuses("base.1.weight is not the one"):
        ox.Run.load(tmp_path / "small", task)
    assert torch.equal(
        flat(ox.Run.load(tmp_path / "whole", task, device="cpu").model), flat(run.model)
    )


def test_writing_to_a_shared_weight_reaches_no_other_run():
    def syncing(model, batch):  # a target network, first written late and through `.data`
        if torch.equal(batch[0], X[32:40]):
            model.base[1].bias.data += model.up.weight.data.sum(1)
        return loss_fn(model, batch)

    model = seeded(Adapted)
    run = ox.Run(
        ox.Task(model, in_order(X, Y), loss_fn=syncing),
        ox.SGD(lr=0.1, momentum=0.5),
        6,
        device="cpu",
    )
    held, before = run.advance(2).model, flat(run.model)
    ahead, thawed, merged = run.fork().advance(), run.fork(), run.fork()
    thawed.model.requires_grad_(True)
    assert not torch.equal(thawed.advance(1).model.base[0].weight, model.base[0].weight)
    ox.landscape(run, size=3, samples=48), ox.lr_find(run, steps=20)
    assert torch.equal(flat(held), before)
    merged.model.base[0].weight.data.zero_()
    truth, _ = plain_loop(model, in_order(X, Y), syncing)
    assert torch.equal(flat(run.advance().model), flat(truth)) and torch.equal(
        flat(ahead.model), flat(truth)
    )
    assert not merged.model.base[0].weight.any() and not torch.equal(
        truth.base[1].bias, model.base[1].bias
    )


def test_exported_weights_are_those_that_were_scored(tmp_path):
    data = TOKENS, TOKENS.roll(-1, 1)
    model = torch.compile(seeded(HeadFirst), backend="eager")
    run = ox.Run(
        ox.Task(model, data, data), ox.ScheduleFreeAdamW(lr=0.1), 10, device="cpu"
    ).advance()
    before, fresh = flat(run.model), HeadFirst().double()
    run.export(tmp_path / "weights")
    fresh.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"))
    assert loss_fn(fresh, data).item() == pytest.approx(run.evaluate()["loss"], rel=1e-12)
    assert torch.equal(flat(run.model), before) and not torch.allclose(flat(fresh), before)
    run_of(ox.Task(seeded(Adapted), (X, Y)), 1).export(tmp_path / "adapter", frozen=False)
    assert safetensors.torch.load_file(tmp_path / "adapter").keys() == {"down.weight", "up.weight"}


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.sigmoid().numpy()
        return F.softplus(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.from_numpy(ctx.slope)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_curvature_of_compiled_models_and_of_those_with_no_second_derivative():
    def model(function):
        return seeded(
            lambda: nn.Sequential(nn.Linear(4, 6), Applying(function), nn.Linear(6, 3))
        ).float()

    def top(model):
        return ox.sharpness(ox.Task(model, (X, Y), loss_fn=loss_fn))

    points = torch.eye(6)
    for plain, awkward, method in (
        (F.softplus, torch.compile(model(F.softplus), backend="aot_eager"), "autograd"),
        (F.softplus, model(Softplus.apply), "finite differences"),
        (
            lambda x: (x[:, None] - points.to(x)).abs().pow(3).sum(2).pow(1 / 3),
            model(lambda x: torch.cdist(x, points.to(x), 3)),
            "finite differences",
        ),
    ):
        found = top(awkward)
        assert found.values == pytest.approx(top(model(plain)).values, rel=1e-3)
        assert found.method == method
    with refuses(r"layer '1'.*\(Softplus\)"):
        top(model(lambda x: Softplus.apply(x).float()))


def test_a_compiled_model_trains_with_padded_accumulation():
    labels = Y.where(torch.arange(48) % 16 > 5, -100)
    task = ox.Task(
        torch.compile(classifier(), backend="aot_eager"), in_order(X, labels), loss_fn=loss_fn
    )
    truth, _ = plain_loop(classifier(), in_order(X, labels, size=16), loss_fn)
    torch.testing.assert_close(flat(run_of(task, 3, accumulate=2).model), flat(truth))


def sam(model, opt, batches):
    params = list(model.parameters())
    loss = sum(loss_fn(model, batch) for batch in batches) / len(batches)
    nudges = [0.05 * grad for grad in torch.autograd.grad(loss, params)]
    for param, nudge in zip(params, nudges, strict=True):
        param.data += nudge
    loss_fn(model, batches[0]).backward()
    for param, nudge in zip(params, nudges, strict=True):
        param.data -= nudge
    opt.step(), opt.zero_grad()
    return {"loss": loss, "nudge": nudges[0].norm()}


def two_players(model, opt, batches):
    for layer in (model[0], model[3]):
        model.requires_grad_(False), layer.requires_grad_(True)
        opt.zero_grad()
        (loss := loss_fn(model, batches[0])).backward()
        opt.step()
    model.requires_grad_(True)
    return loss.item()


def second_order(model, opt, batches):
    opt.zero_grad()
    (loss := loss_fn(model, batches[0])).backward(create_graph=True)
    opt.step()
    return loss


@pytest.mark.parametrize("step_fn", [sam, two_players])
def test_a_step_fn_equals_its_plain_loop_and_moves_the_schedule_once(step_fn):
    config, model = ox.SGD(lr=0.2, momentum=0.5, schedule="linear"), classifier()
    task = ox.Task(model, in_order(X, Y), (X, Y), step_fn=step_fn)
    run = ox.Run(task, config, 6, device="cpu", accumulate=2).advance()
    truth = copy.deepcopy(model)
    opt, batches = torch.optim.SGD(truth.parameters(), 1, 0.5), iter([*in_order(X, Y)] * 2)
    for rate in np.linspace(0.2, 0, 6):
        opt.param_groups[0]["lr"] = rate
        step_fn(truth, opt, list(itertools.islice(batches, 2)))
    torch.testing.assert_close(flat(run.model), flat(truth))
    assert run.history.update_ratio.notna().any()
    fork = run.fork(at=3).advance()
    assert fork.exact and fork.history.equals(run.history)
    table = ox.sweep(task, config, {"lr": [0.1, 0.2, 0.3]}, 6, accumulate=2, device="cpu").table
    assert table.valid_loss[1] == run.evaluate()["loss"]
    with refuses("cannot reach inside a step_fn"):
        ox.Run(task, precision="bf16")


def test_an_optimizer_that_needs_the_graph_forks_exactly():
    task = ox.Task(classifier(), in_order(X, Y), step_fn=second_order)
    run = ox.Run(task, ox.optimizer(pytorch_optimizer.AdaHessian), 12, device="cpu").advance(5)
    fork = run.fork().advance()
    assert fork.exact and fork.history.equals(run.advance().history)
    assert run.history.loss[6:].mean() < run.history.loss[:6].mean()


def test_a_fork_that_is_not_exact_says_so():
    calls = itertools.count(1)

    def counting(model, opt, batches):
        return opt.backward_step(loss_fn(model, batches[0]) / next(calls))

    for options in ({"step_fn": counting}, {"loss_fn": lambda m, b: loss_fn(m, b) / next(calls)}):
        run = run_of(ox.Task(classifier(), (X, Y), **options), 6)
        with pytest.warns(match="not exact: at step"):
            fork = run.fork(at=4) if "step_fn" in options else run.fork(at=0).advance()
        assert run.exact and not fork.exact
    with refuses("should return the loss"):
        run_of(ox.Task(classifier(), (X, Y), step_fn=lambda *_: None), 1)


def test_the_range_test_has_the_runs_accumulation_precision_and_edits():
    def curve(source, *config, **options):
        return ox.lr_find(
            source, *config, seeds=1, steps=20, lowest=1e-3, highest=1, **options
        ).losses

    small, big = (ox.Task(classifier(), in_order(X, Y, size=size)) for size in (8, 16))
    np.testing.assert_allclose(curve(ox.Run(small, "sgd", accumulate=2)), curve(big, "sgd"))
    np.testing.assert_allclose(curve(small, "sgd", accumulate=2), curve(big, "sgd"))
    single = ox.Task(classifier().float(), in_order(X, Y))
    assert (
        1e-5
        < abs(curve(ox.Run(single, "sgd", precision="bf16")) - curve(single, "sgd")).max()
        < 0.1
    )
    edited = ox.Run(small, ox.SGD(lr=0.1, groups=[ox.Group("3")])).set("3", lr=0.3, momentum=0.5)
    same = ox.SGD(groups=[ox.Group("3", lr_mult=3, momentum=0.5)])
    np.testing.assert_allclose(curve(edited), curve(small, same))


OUTSIDE = (
    "StableSPAM AdaShift SCION Kron EmoFact MADGRAD SOAP Ranger Conda ScalableShampoo SPAM Magma"
)


@pytest.mark.parametrize(
    "cls",
    [
        *(getattr(pytorch_optimizer, name) for name in OUTSIDE.split()),
        schedulefree.AdamWScheduleFree,
    ],
)
def test_an_outside_optimizer_is_exact_or_says_so_when_the_run_is_made(cls, recwarn, tmp_path):
    task = ox.Task(classifier().float(), in_order(X, Y), (X, Y))
    run = ox.Run(task, ox.optimizer(cls), 24, device="cpu", eval_every=3)
    said = " ".join(str(warning.message) for warning in recwarn)
    run.advance(10)
    twins = [] if "Forks of this run" in said else [run.fork(), run.fork(at=5)]
    if "keeps state" not in said:
        run.save(tmp_path / "run")
        twins.append(ox.Run.load(tmp_path / "run", task, run.config, "cpu"))
    assert bool(said) == (cls.__name__ in ("Conda", "ScalableShampoo", "Magma"))
    run.advance()
    assert all(torch.equal(flat(twin.advance().model), flat(run.model)) for twin in twins)


def test_interrupts_at_any_instant_of_validation_leave_no_trace(request):
    gc.disable()  # an interrupt inside one of the collector's callbacks would never reach the run
    request.addfinalizer(gc.enable)
    task, config = ox.Task(classifier(), (X, Y), (X, Y), loss_fn=loss_fn), ox.ScheduleFreeAdamW()
    run, calm = (ox.Run(task, config, 999, device="cpu").advance(1) for _ in range(2))
    for instant in itertools.count(1, 5):
        calls = itertools.count()

        def interrupt(frame, *_, calls=calls, instant=instant):
            if not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == instant:
                raise KeyboardInterrupt

        try:
            with torch.enable_grad():
                sys.settrace(interrupt)  # which Python calls as each function begins
                run.evaluate()
                sys.settrace(None)
        except KeyboardInterrupt:  # raising it has ended the tracing
            pass
        run.advance(1)
        if next(calls) <= instant:
            break
    assert run.step > 20 and run.history.equals(calm.advance(run.step - 1).history)
    assert F.cross_entropy(X[:, :3], torch.full_like(Y, -100)).isnan()
