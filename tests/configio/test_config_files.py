import json

import numpy as np
import pytest
from helpers import BUILT_IN, DATA, reference, refuses
from hypothesis import given, strategies as st

import optexplore as ox

EXPECTED = reference("reference/configs/expected.json")
SAMPLES = DATA / "reference/configs"
CLEAN = """optim:
  name: adamw
  lr: 0.001
  betas: [0.8, 0.9]
  sched:
    name: CosineAnnealing
    warmup_steps: 10
"""


@pytest.fixture
def load(tmp_path):
    def load(content, overrides=(), name="file.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return ox.load_config(tmp_path / name, overrides)

    return load


@pytest.mark.parametrize("name", EXPECTED)
def test_nemo_shapes(name, caplog):
    expected = EXPECTED[name]
    if "error_without_overrides" in expected:
        with refuses(expected["error_without_overrides"]):
            ox.load_config(SAMPLES / name)
    config = ox.load_config(
        SAMPLES / name, [f"{k}={v}" for k, v in expected.get("overrides", {}).items()]
    )
    assert (config.name, config.clip_norm) == (
        expected["optimizer"],
        expected.get("clip_grad_norm"),
    )
    assert config.to_dict().items() >= expected["hyperparameters"].items()
    values = np.repeat(
        expected["schedule"]["values"], 2 if expected["schedule"]["unit"] == "epoch" else 1
    )
    np.testing.assert_allclose(config.rates(len(values), steps_per_epoch=2), values, rtol=1e-9)
    for reported in (*expected["not_hyperparameters"], expected.get("written_name", "")):
        assert reported in " ".join(config.notes) and reported in caplog.text


schedules = st.one_of(
    st.builds(
        ox.Cosine,
        warmup=st.integers(0, 99) | st.floats(0, 0.9),
        unit=st.sampled_from(["step", "epoch"]),
    ),
    st.just(
        ox.Piecewise(points=[(0, 0), (0.5, 1), ("end", 0)], total_steps=9).then(
            0.5 * ox.MultiStep()
        )
    ),
    st.just(ox.schedule("torch.CosineAnnealingLR", T_max=5)),
    st.just(ox.schedule("fastai.fit_one_cycle")),
    st.just(ox.schedule("nemo.ExponentialLR", gamma=0.9, unit="step")),
)


@given(
    st.sampled_from([name for name in BUILT_IN if name != "rprop"]),
    st.floats(1e-12, 10),
    schedules,
    st.text(min_size=1, max_size=8) | st.sampled_from(["${a}", "???", "no", "1e3", "010"]),
    st.sampled_from(["a.yaml", "a.json"]),
)
def test_round_trip(tmp_path, name, lr, schedule, pattern, file):
    groups = [ox.Group(pattern, lr_mult=0.1, weight_decay=1e-7)]
    config = ox.optimizer(
        name, lr=lr, schedule=schedule, groups=groups, schedules={"weight_decay": "linear"}
    )
    ox.save_config(config, tmp_path / file)
    assert ox.load_config(tmp_path / file) == config


@pytest.mark.parametrize("file", ["config-v1.yaml", "config-v1.json"])
def test_released_format_loads(file):
    groups = [ox.Group("head", lr_mult=10, weight_decay=0)]
    expected = ox.AdamW(lr=3e-3, schedule=ox.Cosine(warmup=0.05), clip_norm=1, groups=groups)
    assert ox.load_config(DATA / "saved" / file) == expected
    assert (
        ox.load_config(DATA / "saved" / file, ["lr=1e-3", "schedule.warmup=5"]).schedule.warmup == 5
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        *(CLEAN.encode(codec) for codec in ("utf-16", "utf-16-le", "utf-16-be")),
        ("# café\n" + CLEAN).encode("cp1252"),
        CLEAN.upper(),
        CLEAN.lower(),
        CLEAN.replace("0.001", "'1e-3'").replace("10", '"10"').replace("0.8", "'.8'"),
        CLEAN.replace("10", "010").replace("[0.8, 0.9]", "(0.8, 0.9)"),
        "rate: &r 1e-3\nbroken: ${oops\ngap: ???\n" + CLEAN.replace("0.001", "*r"),
    ],
)
def test_untidy_files_mean_the_same(load, content):
    assert load(content) == load(CLEAN)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
DOUBLING = "s0: x\n" + "".join(f"s{i + 1}: ${{s{i}}}${{s{i}}}\n" for i in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("lr:", "weight_decy:"), r"optim\.weight_decy: .*'weight_decay'"),
        (
            CLEAN.replace("warmup_steps", "warmup_step"),
            r"optim\.sched\.warmup_step: .*'warmup_steps'",
        ),
        (CLEAN.replace("0.9]", "1.5]"), r"optim\.betas: .*1\.5"),
        (CLEAN.replace("0.001", "yes"), r"optim\.lr"),
        (CLEAN.replace("0.001", "0,001"), r"optim\.lr"),
        (CLEAN.replace("adamw", "adamx"), r"optim\.name: .*Did you mean"),
        (
            CLEAN.replace("CosineAnnealing", "CosineAneal"),
            r"optim\.sched\.name: .*nemo\.CosineAnnealing",
        ),
        (CLEAN + "  lr: 1\n", "twice"),
        (CLEAN + "  LR: 1\n", "twice"),
        (CLEAN.replace("0.001", "${nowhere}"), "optim.lr refers to 'nowhere'"),
        (CLEAN.replace("0.001", "${oc.env:HOME}"), "never run code"),
        ("a: ${b}\nb: ${a}\n" + CLEAN.replace("0.001", "${a}"), "circular"),
        (CLEAN.replace("0.001", "${optim}"), "circular"),
        (CLEAN.replace("0.001", "x${optim.lr}"), "circular"),
        ("optim: &a {sched: *a}", "circular"),
        (LAUGHS + CLEAN, "limit"),
        (DOUBLING + CLEAN.replace("0.001", "${s30}"), "limit"),
        ("[" * 100_000, "limit|maximum nesting"),
        ("#" * 10_000_001, "10 MB"),
        ("optim: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("optim:\n  _target_: this.Optimizer", r"optim\._target_: .*never import"),
        ("optexplore: 2\nname: sgd", "newer"),
        ("model: {width: 3}", "no model.optim"),
        ("optim: [1]", "block of options"),
        ("optim: {name: adam", "not valid YAML"),
        ("lr: 1", "name is missing"),
        ("", "no config"),
        (b"\x00\xff\x80PK", "file.yaml"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_bad_files_name_the_file_and_the_cause(load, content, message):
    with refuses(message) as caught:
        load(content)
    assert "file.yaml" in str(caught.value)


def test_overrides(load):
    assert load("rate: 1\n" + CLEAN.replace("0.001", "${rate}"), ["rate=1e-2"]).lr == 0.01
    assert load(CLEAN, ["trainer.max_steps=7", "+optim.eps=1e-3"]).schedule.max_steps == 7
    assert load(json.dumps({"name": "sgd"}), {"lr": 2}, "a.json").lr == 2
    with refuses("Did you mean 'optim.lr'"):
        load(CLEAN, ["optm.lr=1"])
    with refuses("should look like"):
        load(CLEAN, ["optim.lr"])
    with refuses("absent.yaml"):
        ox.load_config("absent.yaml")


def test_nemos_defaults_and_lengths(load):
    assert load("model: {optim: {lr: 1}}") == ox.Adam(lr=1)
    assert load("optim: {name: adamw}").weight_decay == 0.01
    auto = load("optim: {name: adamw, eps: 1, args: {name: auto}}")
    assert auto == ox.AdamW(weight_decay=0) and "optim.eps" in auto.notes[0]
    stated = CLEAN + "    max_steps: 50\n"
    assert load(stated + "trainer: {max_steps: 70}").schedule.max_steps == 70
    assert load(stated + "trainer: {max_steps: -1}").schedule.max_steps == 50
    assert load(CLEAN + "trainer: {max_steps: '???'}").schedule.max_steps is None
    plateau = load("optim: {sched: {name: ReduceLROnPlateau, patience: 2, min_lr: 1e-5}}")
    assert plateau.schedule == ox.Plateau(patience=2, floor=1e-5)


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_text_in_a_value_survives_any_encoding(codec, tmp_path):
    text = "name:\xa0sgd  # it’s €5\ngroups: [{match: head, name: tête}]\n"
    (tmp_path / "a.yaml").write_bytes(text.encode(codec))
    assert ox.load_config(tmp_path / "a.yaml") == ox.SGD(groups=[ox.Group("head", name="tête")])


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("stray", [b"\x92", b"\x81", b"\x9d\xe9", b"\x85"])
def test_a_stray_byte_in_a_comment_does_not_matter(mark, stray, tmp_path):
    (tmp_path / "a.yaml").write_bytes(mark + b"name: sgd  # it" + stray + b"s: fine\nlr: 0.5\n")
    assert ox.load_config(tmp_path / "a.yaml") == ox.SGD(lr=0.5)
