"""Every update rule against an independent implementation."""

from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_optimizer
import schedulefree
import torch
from helpers import BUILT_IN, reference, small_model, train, weights
from hypothesis import given, strategies as st

import optexplore as ox
from optexplore.optim.arrays import Arrays
from optexplore.optim.backend import RuleOptimizer, apply_rule

NEMO = reference("reference/optimizers.json")
DECAY = {"weight_decay": 0.1}
TORCH_CASES = [
    *((name, {}) for name in BUILT_IN if type(ox.optimizer(name)).torch_class),
    ("sgd", {"momentum": 0.9, "dampening": 0.3, **DECAY}),
    ("sgd", {"dampening": 0.5, "maximize": True}),
    ("sgd", {"momentum": 0.8, "nesterov": True}),
    ("adam", {"amsgrad": True, "betas": (0.5, 0.6), **DECAY}),
    ("adam", {"decoupled_weight_decay": True, "maximize": True, **DECAY}),
    ("adamw", {"amsgrad": True, "betas": (0.5, 0.6), **DECAY}),
    ("adadelta", {"rho": 0.5, **DECAY}),
    ("adamax", {"eps": 1e-2, **DECAY}),
    ("adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, **DECAY}),
    ("rmsprop", {"momentum": 0.7, "centered": True, **DECAY}),
    ("rprop", {"etas": (0.3, 1.5), "step_sizes": (5e-3, 0.02)}),
    ("nadam", {"momentum_decay": 0.1, **DECAY}),
    ("nadam", {"decoupled_weight_decay": True, **DECAY}),
    ("radam", {"betas": (0.9, 0.6), **DECAY}),
    ("radam", {"decoupled_weight_decay": True, **DECAY}),
]


@pytest.fixture(autouse=True)
def doubles():
    torch.set_default_dtype(torch.float64)  # torch keeps NAdam's product in the default dtype
    yield
    torch.set_default_dtype(torch.float32)


def replay(make, steps=12, names=("W", "b")):
    """The weights after an optimizer has been given the reference's gradients."""
    params = {name: torch.tensor(NEMO["init"][name], requires_grad=True) for name in names}
    opt = make(list(params.values()))
    for grads in NEMO["grads"][:steps]:
        for name, param in params.items():
            param.grad = torch.tensor(grads[name])
        opt.step()
    return {name: param.detach() for name, param in params.items()}


def assert_close(ours, theirs, atol=1e-12):
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-10, atol=atol)


@pytest.mark.parametrize(("name", "options"), TORCH_CASES, ids=str)
def test_rule_and_wrapper_equal_torch(name, options):
    config = ox.optimizer(name, **options)
    cls = type(config)
    truth = replay(lambda params: getattr(torch.optim, cls.__name__)(params, **options))
    assert_close(replay(config.build), truth)
    assert_close(replay(lambda p: RuleOptimizer(p, cls.rule, config.hyperparameters())), truth)


@pytest.mark.parametrize("name", BUILT_IN)
def test_rule_gives_the_same_on_numpy_and_changes_nothing_in_place(name):
    config = ox.optimizer(name, lr=0.01)
    h, w, state = SimpleNamespace(**config.hyperparameters()), np.array(NEMO["init"]["W"]), {}
    for t, grads in enumerate(NEMO["grads"], 1):
        g = np.array(grads["W"])
        for array in (w, g, *state.values()):
            if isinstance(array, np.ndarray):
                array.flags.writeable = False
        w, state = apply_rule(type(config).rule, Arrays(), h, t, w, g, state)
    assert_close({"W": w}, replay(config.build))


@given(
    name=st.sampled_from(["adam", "adamw", "adamax", "nadam", "radam"]),
    lr=st.floats(1e-5, 1),
    betas=st.tuples(st.floats(0, 0.99), st.floats(0, 0.9999)),
    weight_decay=st.floats(0, 1),
)
def test_adam_family_equals_torch_at_any_setting(name, **options):
    config = ox.optimizer(name, **options)
    cls = type(config)
    ours = replay(lambda params: RuleOptimizer(params, cls.rule, config.hyperparameters()))
    assert_close(ours, replay(lambda params: cls.torch_class(params, **options)), atol=1e-9)


@pytest.mark.parametrize("case", NEMO["cases"], ids=lambda case: case["id"])
def test_nemo_reference(case):
    config = ox.optimizer(case["name"], **case["args"])
    checkpoints = [key for key in case if key.startswith("after_")]
    assert checkpoints
    for key in checkpoints:
        assert_close(replay(config.build, int(key.removeprefix("after_"))), case[key])


@pytest.mark.parametrize("case", reference("optax.json")["cases"], ids=lambda case: case["name"])
def test_optax_reference(case):
    atol = 1e-7 if case["name"] == "muon" else 1e-12  # the two guard the norm differently
    assert_close(replay(ox.optimizer(case["name"], **case["args"]).build), case["end"], atol)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ox.Lion(lr=0.01, **DECAY), lambda p: pytorch_optimizer.Lion(p, 0.01, **DECAY)),
        (ox.AdaBelief(lr=0.01, **DECAY), lambda p: pytorch_optimizer.AdaBelief(p, 0.01, **DECAY)),
        (ox.Adan(lr=0.01, **DECAY), lambda p: pytorch_optimizer.Adan(p, 0.01, **DECAY)),
        (
            ox.Adan(lr=0.01, no_prox=True, **DECAY),
            lambda p: pytorch_optimizer.Adan(p, 0.01, weight_decouple=True, **DECAY),
        ),
    ],
    ids=["lion", "adabelief", "adan", "adan-no-prox"],
)
def test_pytorch_optimizer_agrees(ours, theirs):
    assert_close(replay(ours.build), replay(theirs), atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_is_torchs_up_to_bfloat16(options):
    start = torch.tensor(NEMO["init"]["W"])
    ours = replay(ox.Muon(lr=0.01, **options).build)
    theirs = replay(lambda p: torch.optim.Muon(p, lr=0.01, **options), names=["W"])
    assert (ours["W"] - theirs["W"]).norm() < 0.03 * (theirs["W"] - start).norm()
    assert_close({"b": ours["b"]}, replay(lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1)))


def test_muon_flattens_kernels():
    kernel, grad = torch.randn(4, 2, 3, 3), torch.randn(4, 2, 3, 3)
    shaped, flat = kernel.clone().requires_grad_(), kernel.reshape(4, -1).clone().requires_grad_()
    for param in (shaped, flat):
        param.grad = grad.reshape(param.shape)
        ox.Muon().build([param]).step()
    assert torch.equal(shaped.reshape(4, -1), flat) and not torch.equal(shaped, kernel)


def test_schedule_free_trains_and_evaluates_as_its_authors_package():
    ours, theirs = small_model(), small_model()
    opt = ox.ScheduleFreeAdamW(lr=0.05, r=1, schedule=ox.Constant(warmup=5), **DECAY).build(ours)
    other = schedulefree.AdamWScheduleFree(theirs.parameters(), 0.05, r=1, warmup_steps=5, **DECAY)
    other.train()
    trained = train(ours, opt, 20)
    torch.testing.assert_close(trained, train(theirs, other, 20))
    other.eval()
    with opt.averaged():
        torch.testing.assert_close(weights(ours), weights(theirs))
        assert not torch.allclose(weights(ours), trained)
    assert torch.equal(weights(ours), trained)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_step_leaves_gradients_alone_and_ignores_their_reuse(name):
    config, ends = ox.optimizer(name), []
    for reuse in (False, True):
        param = torch.tensor(NEMO["init"]["W"], requires_grad=True)
        opt, param.grad = config.build([param]), torch.zeros(3, 4)
        for grads in NEMO["grads"]:
            grad = torch.tensor(grads["W"])
            param.grad = param.grad.copy_(grad) if reuse else grad.clone()
            opt.step()
            assert torch.equal(param.grad, grad)
        ends.append(param)
    assert torch.equal(*ends)


@pytest.mark.parametrize("name", BUILT_IN)
def test_zero_weights_with_zero_gradients_stay_zero(name):
    param = torch.zeros(2, 3, dtype=torch.float32, requires_grad=True)
    opt = ox.optimizer(name).build([param])
    for _ in range(7):
        opt.backward_step(0 * param.sum())
    assert not param.any()  # nor NaN, from dividing nothing by nothing


def test_adam_can_reach_the_worst_point_where_amsgrad_does_not():
    """The counterexample of Reddi, Kale and Kumar (2018)."""
    ends = []
    for amsgrad in (False, True):
        x = torch.zeros(1, requires_grad=True)
        opt = ox.Adam(lr=0.5, betas=(0, 1 / 17), amsgrad=amsgrad, schedule=ox.InverseSqrt()).build(
            [x]
        )
        for step in range(3000):
            opt.backward_step((4 if step % 3 == 0 else -1) * x.sum())
            x.data.clamp_(-1, 1)
        ends.append(x.item())
    assert ends[0] > 0.98 and ends[1] < -0.98
