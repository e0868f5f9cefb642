"""What a diagnosis shows, and what a saved one gives away."""

import re

import numpy as np
import pytest
import torch
from helpers import refuses
from plotly.offline import get_plotlyjs
from torch import nn

import optexplore as ox
from optexplore.diagnosis.case import Case
from optexplore.diagnosis.causes import arithmetic, data, targets, validation
from optexplore.diagnosis.toy_task import digits, language
from optexplore.plots.training import ALARM
from optexplore.runs.inspection import draw_examples


def saved(report, folder, **options):
    """The page, less plotly's own code."""
    report.save(folder / "report.html", **options)
    return (folder / "report.html").read_text("utf-8").replace(get_plotlyjs(), "")


def spoilt(x, y):
    x[900] = -987
    return x, y


@pytest.fixture(scope="module")
def run():
    task = digits(spoil=spoilt, name="<i>mine</i>")
    return ox.Run(task, ox.SGD(lr=0.1, momentum=0.9), 60).advance()


@pytest.fixture(scope="module")
def report(run):
    return ox.diagnose(run)


def test_a_page_holds_examples_only_if_asked(report, tmp_path):
    private, whole = saved(report, tmp_path), saved(report, tmp_path, examples=True)
    assert "Example 900 has" in private and "&lt;i&gt;mine" in private and "<i>" not in private
    assert "-987" in whole and "Usual:" in whole and whole.count("Plotly.newPlot") == 2
    assert "as large as" not in private and private.count("Plotly.newPlot") == 1
    assert not re.search(r"(?<!\w)-987(?!\w)|Usual:|src=|https?:", private)
    with refuses("Could not write"):
        report.save(tmp_path)


def test_the_picture_has_the_original_the_controls_and_the_cure(run, report):
    lines = {trace.name: trace for trace in report.plot().data if trace.mode == "lines"}
    original, cure = lines["original"], lines["the cure, without that example"]
    assert original.line.color == run.plot().data[0].line.color != cure.line.color
    at = report.findings[0].experiment.at
    for factor in (0.97, 1.03):
        control = lines[f"control, with the rate times {factor}"]
        truth = run.fork(at, lr=0.1 * factor).advance().history.loss
        assert control.x[np.argmax(control.y)] == pytest.approx(truth.idxmax(), abs=1)
        assert max(control.y) > 2 * max(cure.y) and control.line.color != cure.line.color


def test_one_jump_has_one_step(run, report):
    step = next(step for step in range(60) if 900 in run.batch(step).indices)
    assert re.findall(r"(?:jumps|came) at step (\d+)", repr(report)) == [str(step)] * 2


def test_a_bad_example_that_made_no_spike_has_a_step_and_a_picture():
    def model():
        return nn.Sequential(nn.Tanh(), nn.Linear(64, 10))

    run = ox.Run(digits(model, spoilt), "adam", 30).advance()
    fault = data.bad_data(Case(run))
    assert 900 in run.batch(fault.step).indices and (fault.shown[0][1] == -987).all()


def test_a_page_keeps_back_what_an_error_says(tmp_path):
    def loss_fn(model, batch):
        if is_over and not model.training:
            raise ValueError("cannot score\nJane Doe")
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    is_over = False
    run = ox.Run(digits(loss_fn=loss_fn), ox.Adam(lr=0.01), 5).advance()
    is_over = True
    report = ox.diagnose(run)
    assert "Jane" in saved(report, tmp_path, examples=True)
    assert "ValueError" in (page := saved(report, tmp_path)) and "Jane" not in page


def regression(scale=1, target=0.5, last=nn.Identity, valid=1):
    x = torch.rand(64, 1) / 1000 + 1
    y = torch.rand(64, 1) / 1000 + target
    model = nn.Sequential(nn.Linear(1, 1), last())
    return ox.Task(model, (x * scale, y), (x * valid, y), criterion=nn.MSELoss())


@pytest.mark.parametrize(
    ("check", "task", "value"),
    [
        (data.unscaled_inputs, lambda: regression(scale=987), "98"),
        (data.unscaled_inputs, lambda: regression(target=987), "98"),
        (arithmetic.unreachable_targets, lambda: regression(target=987, last=nn.Tanh), "98"),
        (validation.validation_mismatch, lambda: regression(valid=987), "98"),
        (targets.untaught_token, lambda: language(pad=1), "token 1"),
    ],
)
def test_values_from_the_data_are_marked_as_quoted(check, task, value):
    fault = check(Case(ox.Run(task(), ox.Adam(lr=0.01), 10).advance()))
    assert value in fault.quoted and fault.quoted in fault.evidence
    assert not re.search(rf"(?<![\d.,]){value}\d?\b", fault.evidence.replace(fault.quoted, ""))


@pytest.mark.parametrize("losses", [[1, 0.5, 0.3, 0.2], ["nan"] * 4])
def test_curves_alone_rule_nothing_out(tmp_path, losses):
    rows = "".join(f"{step},{loss}\n" for step, loss in enumerate(losses))
    (tmp_path / "metrics.csv").write_text(f"step,loss\n{rows}")
    page = saved(ox.diagnose(ox.load_recording(tmp_path / "metrics.csv")), tmp_path)
    assert "record alone" in page and "no sign" not in page and "bad-data" not in page


@pytest.mark.parametrize(("bad", "said"), [(torch.nan, "1 NaN"), (torch.inf, "1 infinite")])
def test_one_bad_number_in_a_large_example_is_seen(bad, said):
    image, row = torch.rand(3, 224, 224), torch.rand(5000)
    image[1, 101, 51] = row[4321] = bad
    (_, marks), frame = draw_examples([("it", image)])
    ((down, across),) = np.argwhere(marks["z"]) * marks["dx"]
    assert down <= 101 < down + marks["dy"] and across <= 51 < across + marks["dx"]
    assert marks["colorscale"][1][1] == ALARM and said in frame["annotations"][0]["text"]
    (line, crosses), _ = draw_examples([("it", row)])
    assert said in line["name"] and list(crosses["x"]) == [4321]
