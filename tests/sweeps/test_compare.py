import csv
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from browser.lab import wait_for
from helpers import DATA, refuses
from hypothesis import given, strategies as st
from scipy import stats
from torch import nn

import optexplore as ox
from optexplore.dashboards.arena import _ways_to_judge
from optexplore.runs.trainer import Trainer
from optexplore.sweeps import tuning
from optexplore.sweeps.compare import judge

SMALL = {"trials": 8, "steps": 60, "seeds": 4, "device": "cpu"}


def test_an_optimizer_ties_with_itself():
    result = ox.compare("spirals", ["adam", ox.Adam(lr=1e-6)], **SMALL)
    assert result.winner is None and "tie between Adam 1 and Adam 2" in result.verdict


@pytest.mark.filterwarnings("ignore:.*edge")
def test_a_crippled_one_loses_and_the_table_is_true(tmp_path):
    racers = {"=crippled": ox.Adam(eps=1e6), "<b>": ox.Adam()}
    result = ox.compare("digits-mlp", racers, target=0.5, **SMALL)
    assert result.winner == "<b>" and "<b>" not in result._repr_html_().partition("<table")[2]
    row = result.table.loc["<b>"]
    runs = [
        ox.Run("digits-mlp", result.configs["<b>"], 60, seed, "cpu", eval_every=12).advance()
        for seed in (1, 2, 3, 4)
    ]
    losses = [run.evaluate()["loss"] for run in runs]
    bounds = stats.t.interval(0.95, 3, np.mean(losses), stats.sem(losses))
    assert (row.valid_loss, row.low, row.high) == pytest.approx(
        (np.mean(losses), *bounds), rel=1e-4
    )
    assert row.steps_to_target == np.median(
        [(r.history.valid_loss <= 0.5).idxmax() + 1 for r in runs]
    )
    weights = sum(param.nbytes for param in runs[0].model.parameters())
    assert row.memory_mb == pytest.approx(2 * weights / 2**20, rel=0.01)
    assert 0 <= row.seconds_low < row.seconds_to_target < row.seconds_high
    assert np.isnan(result.table.steps_to_target["=crippled"])
    result.to_csv(tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(encoding="utf-8-sig") as file:
        assert [line["optimizer"] for line in csv.DictReader(file)] == ["<b>", "'=crippled"]
    drawn = {kind: result.plot(kind).data for kind in ("curves", "rates", "parallel")}
    band, median = (trace for trace in drawn["curves"] if trace.name == "&lt;b&gt;")
    curves = np.array([run.history.valid_loss.dropna() for run in runs])
    assert list(median.x) == list(range(12, 61, 12))
    np.testing.assert_allclose(median.y, np.median(curves, 0), rtol=1e-4)
    np.testing.assert_allclose(band.y, [*curves.min(0), *curves.max(0)[::-1]], rtol=1e-4)
    trials = drawn["rates"][1]
    assert trials.x[trials.y.argmin()] == row.lr and len(trials.x) == SMALL["trials"]
    assert len(drawn["parallel"]) == SMALL["trials"]
    assert drawn["parallel"][-1].hovertext.startswith(f"lr={row.lr:.3g}:")  # the best is on top


def test_a_best_value_at_the_edge_warns_and_accuracy_is_maximized():
    with pytest.warns(match="best lr, .* edge"):
        result = ox.compare(
            "digits-mlp", ["sgd", "adam"], search={"lr": (1e-5, 2e-3)}, metric="accuracy", **SMALL
        )
    assert result.winner == result.table.index[0] == "Adam"


@given(st.integers(0, 10**6), st.integers(2, 8), st.floats(0, 3))
def test_the_verdict_is_a_paired_t_test(seed, seeds, gap):
    luck, noise = np.random.default_rng(seed).standard_normal((2, seeds))
    a, b = 10 * luck, 10 * luck + gap + noise
    winner, sentence = judge({"a": a, "b": b}, "loss", 1)
    assert (winner is None) == (stats.ttest_rel(a, b).pvalue >= 0.05) == ("tie" in sentence)
    assert winner in (None, "a" if a.mean() < b.mean() else "b")


def test_refusals():
    for bad, message in (
        ({"seeds": 1}, "at least 2"),
        ({"metric": "acc"}, "no metric"),
        ({"search": ["lrr"]}, "mean 'lr'"),
        ({"trials": 10**5}, "limit"),
        ({"search": {"Adan": ["lr"]}}, "labelled 'Adan'"),
        ({"search": {"adam": ["nesterov"]}}, "no option 'nesterov'"),
        ({"by": "seconds"}, "needs a target"),
        ({"by": "steps", "target": 9}, "better than the untrained"),
    ):
        with refuses(message):
            ox.compare("spirals", ["sgd", "adam"], **bad)
    with refuses("two optimizers"):
        ox.compare("spirals", ["sgd"])


@pytest.mark.filterwarnings("ignore:.*edge")
def test_the_arena_cancels_resumes_and_equals_its_code(tmp_path):
    arena = ox.Arena("spirals", ["sgd", "adam", "lion"], **SMALL)
    try:
        wait_for(
            lambda: arena.report and arena.report.comparison and arena.result.entries[0].tuning
        )
        arena.cancel()
        wait_for(lambda: arena.start_button.description == "Resume")
        stored = {file: file.stat().st_mtime_ns for file in arena.folder.rglob("trials-*")}
        arena.start_button.click()
        wait_for(lambda: arena.result.done)
        assert stored and all(file.stat().st_mtime_ns == when for file, when in stored.items())
        exec(arena.code(), scope := {})
        assert scope["result"].table.valid_loss.equals(arena.result.table.valid_loss)
        arena.save_config(tmp_path / "best.yaml")
        assert (
            ox.load_config(tmp_path / "best.yaml")
            == arena.result.configs[arena.result.table.index[0]]
        )
    finally:
        arena.close()
    assert not arena.folder.exists()


@pytest.mark.filterwarnings("ignore:.*edge")
@pytest.mark.parametrize(("trials", "multiplier"), [(3, 10), (6, 3), (8, 0.3), (8, 1e-3)])
def test_a_twin_at_another_scale_of_rate_does_not_lose(trials, multiplier):
    twin = ox.SGD(groups=[ox.Group("*", lr_mult=multiplier)])
    result = ox.compare("digits-mlp", ["sgd", twin], **SMALL | {"trials": trials})
    assert result.winner is None and "tie" in result.verdict
    assert [len(entry.tuning) for entry in result.entries] == [trials] * 2
    if trials == 3 or multiplier == 1e-3:
        assert "more trials are needed" in result.verdict


@pytest.mark.filterwarnings("ignore:.*edge")
def test_a_twin_does_not_lose_on_a_noisy_problem():
    random = torch.Generator().manual_seed(10)
    x = torch.randn(1256, 20, generator=random)
    y = x @ torch.randn(20, 1, generator=random) + 0.5 * torch.randn(1256, 1, generator=random)

    def model():
        return nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 1))

    task = ox.Task(model, (x[:1000], y[:1000]), (x[1000:], y[1000:]), 64, nn.MSELoss())
    twin = ox.Adam(groups=[ox.Group("*", lr_mult=3)])
    assert ox.compare(task, ["adam", twin], 8, 100, device="cpu").winner is None


def test_good_decades_are_a_fine_grids_or_are_not_given():
    rates = np.logspace(-3, 0.5, 64)
    losses = ox.sweep("digits-mlp", "adam", {"lr": rates}, 30, device="cpu").table.valid_loss
    gains = ox.Run("digits-mlp", device="cpu").evaluate()["loss"] - losses.to_numpy()
    truth = np.ptp(np.log10(rates[gains >= 0.95 * np.nanmax(gains)]))
    few, many = (
        ox.compare("digits-mlp", ["adam", "sgd"], trials, 30, 2, device="cpu").table.good_lr_decades
        for trials in (6, 32)
    )
    assert few.isna().all() and many["Adam"] == pytest.approx(truth, abs=0.1)


def test_a_metric_of_unknown_direction_is_asked_about():
    task = ox.task("spirals", hidden=8)
    task.metrics = {"hit_rate": lambda outputs, y: (outputs.argmax(1) == y).float().mean()}
    arguments = task, "adam", {"lr": [0, 0.05]}, 30
    with refuses("maximize=True or"):
        ox.sweep(*arguments, metric="hit_rate")
    with refuses("maximize=True or"):
        ox.compare(task, ["sgd", "adam"], metric="hit_rate")
    assert ox.sweep(*arguments, metric="hit_rate", maximize=True).best_config.lr == 0.05
    ways = _ways_to_judge(task)
    assert ways["highest hit_rate"]["maximize"] and "hit_rate" not in ways


@pytest.mark.filterwarnings("ignore:.*edge")
def test_own_ranges_and_judging_by_time(monkeypatch):
    search = {"slow": {"lr": (1e-3, 2e-3)}, "quick": {"lr": (0.01, 0.02)}}
    options = {"search": search, "target": 1.5, "device": "cpu"}

    def compared(by):
        racers = {"slow": "adam", "quick": "adam"}
        return ox.compare("digits-mlp", racers, 6, 50, 3, by=by, **options)

    result = compared("steps")
    assert result.winner == "quick" and "steps to target" in result.verdict
    for entry in result.entries:
        low, high = search[entry.label]["lr"]
        assert all(low <= trial.setting["lr"] <= high for trial in entry.tuning)
        config = result.configs[entry.label]
        runs = [
            ox.Run("digits-mlp", config, 50, s, "cpu", eval_every=1).advance() for s in (1, 2, 3)
        ]
        arrivals = [(run.history.valid_loss <= 1.5).idxmax() + 1 for run in runs]
        assert result.table.steps_to_target[entry.label] == np.median(arrivals)

    def dear_if_quick(runner, trial):
        return 1.0 if trial.config.lr > 0.005 else 0.01, 0

    monkeypatch.setattr("optexplore.sweeps.compare.measure_costs", dear_if_quick)
    result = compared("seconds")
    assert result.winner == result.table.index[0] == "slow"


def test_a_rival_that_never_arrives_loses_only_if_it_had_the_time():
    quick, never = np.array([10.0, 11, 12]), np.full(3, np.inf)
    for budget, winner in ((50.0, "a"), (12.0, None)):
        bounds = {"a": (quick - 1, quick), "b": (np.full(3, budget), never)}
        assert judge({"a": quick, "b": never}, "seconds", 1, bounds=bounds)[0] == winner


def test_six_trials_find_nearly_the_best_rate():
    result = ox.compare("digits-mlp", ["sgd", "adam"], 6, 100, 2, metric="accuracy", device="cpu")
    swept = ox.sweep("digits-mlp", "sgd", {"lr": np.logspace(-2, 1, 13)}, 100, device="cpu").table
    assert result.table.valid_accuracy["SGD"] > swept.valid_accuracy.max() - 0.03


@given(st.floats(0.05, 0.95), st.floats(1, 30), st.integers(6, 20))
def test_the_search_closes_in_on_the_floor_of_any_valley(floor, cliff, trials):
    def valley(places):
        return np.where(places < floor, floor - places, cliff * (places - floor))

    wide = tuning.first_share(trials)
    places = (np.arange(wide) + 0.5) / wide
    while len(places) < trials:
        places = np.r_[places, tuning.next_places(places, valley(places), 1)]
    assert len(set(places)) == trials and valley(places).min() < 0.6 / trials


def counted(method):
    return mock.patch.object(Trainer, method, autospec=True, side_effect=getattr(Trainer, method))


def outcomes(result):
    return [(r.setting, r.outcome) for e in result.entries for r in e.tuning + e.finals]


@pytest.mark.filterwarnings("ignore:.*edge")
def test_hopeless_trials_stop_and_say_so_and_validation_is_a_small_part():
    def compared(**options):  # accumulation keeps them out of lanes
        return ox.compare("digits-mlp", ["sgd", "adam"], 6, 24, 2, accumulate=2, **options)

    with counted("step") as steps, counted("evaluate") as validations:
        result = compared(device="cpu")
    entry = result.entries[1]
    stopped = [r for e in result.entries for r in e.tuning if r.outcome.status == "stopped"]
    timing = 2 * 3 * 12
    assert stopped and steps.call_count - timing == 16 * 24 - 18 * len(stopped)
    assert validations.call_count * 360 <= 3 * (steps.call_count - timing) * 128 / 5
    for each in stopped:
        whole = ox.Run("digits-mlp", each.trial.config, 24, 0, "cpu", accumulate=2)
        assert each.outcome.curves["loss"] == [whole.advance(6).evaluate()["loss"]]
        assert whole.advance().evaluate()["loss"] > 2 * result.table.valid_loss.max()
    points = result.plot("rates").data[1]
    said = ["stopped as hopeless at step 6" in words for words in points.hovertext]
    assert said == [r in stopped for r in entry.tuning] and any(said)
    assert said == [symbol == "square-open" for symbol in points.marker.symbol]
    assert f"stopped early: {len(stopped)} of" in repr(result)
    with ThreadPoolExecutor(2) as pool:
        assert repr(outcomes(compared(device="cpu", executor=pool))) == repr(outcomes(result))


@pytest.mark.filterwarnings("ignore:.*edge")
@pytest.mark.parametrize("sample", ["sweep-v3-comparison", "sweep-v4"])
def test_a_stored_comparison_gives_what_a_fresh_one_would(sample, tmp_path):
    task, how = ox.task("spirals", hidden=4), {"accumulate": 2, "device": "cpu"}
    store = shutil.copytree(DATA / "saved" / sample, tmp_path / "store")
    files = set(store.rglob("trials-*"))
    old, new = (ox.compare(task, ["sgd", "adam"], 3, 24, 2, store=s, **how) for s in (store, None))
    assert set(store.rglob("trials-*")) == files
    for (_, theirs), (_, ours) in zip(outcomes(old), outcomes(new), strict=True):
        assert (theirs.status, theirs.validated) == (ours.status, ours.validated)
        assert theirs.curves["loss"] == pytest.approx(ours.curves["loss"], rel=1e-2)
    (stopped, *_) = (r for r in old.entries[1].tuning if r.outcome.status == "stopped")
    folder = next(store.glob("Adam*"))
    swept = ox.sweep(task, "adam", stopped.setting, 24, store=folder, evaluations=20, **how)
    assert swept.outcomes[0].status == "finished" and len(swept.outcomes[0].curves["loss"]) == 20
