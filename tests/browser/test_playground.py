"""Each control of the playground and the schedule designer, worked by mouse and keyboard."""

import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from browser.lab import notebook, wait_for

pytestmark = pytest.mark.browser


def changes(lab, action, index=0):
    """Do something, and wait for the paths to change."""
    before = str(lab.drawn("paths", index))
    action()
    wait_for(lambda: str(lab.drawn("paths", index)) != before)
    expect(lab.page.locator("[data-ahead]")).to_have_count(0)
    return lab.drawn("paths", index)


def racers(lab):
    assert len(changes(lab, lambda: lab.choose("Add an optimizer", "lion"))) == 5
    assert changes(lab, lambda: lab.click("Duplicate"))[-1]["name"] == "Lion (2)"
    assert len(changes(lab, lambda: lab.click("Hide"))) == 5
    assert len(changes(lab, lambda: lab.click("Show"))) == 6
    assert len(changes(lab, lambda: lab.click("Remove"))) == 5
    lab.click("RMSprop")
    lab.control("α (smoothing)").wait_for()
    changes(lab, lambda: lab.type("Gradient clipping", "0.5"))
    lab.text(re.compile("^Schedule$")).click()
    changes(lab, lambda: lab.choose("Shape", "cosine"))
    changes(lab, lambda: lab.control("Warm-up").locator(".noUi-handle").press("PageUp"))
    changes(lab, lambda: lab.click("Tune"))
    lab.click("Steps, noise and start")
    changes(lab, lambda: lab.type("Gradient noise", "2"))
    assert len(changes(lab, lambda: lab.type("Steps", "200"))[0]["x"]) == 201


def ahead_of_the_kernel(lab):
    """The page draws a move before the kernel can hear of it, and gives way to the answer."""
    move = """(el, position) => { const plot = document.querySelector('.ox-plot');
        el.noUiSlider.set(position);
        return [Array.from(plot.oxFrame.paths[1].x), Boolean(plot.closest('[data-ahead]'))] }"""
    lab.page.locator(".ox-pick").nth(1).click()
    expect(lab.control("Momentum value").locator("input")).to_have_value("0.95")
    slider, board = (
        lab.control("Momentum").locator(".noUi-target"),
        lab.page.locator("[data-ahead]"),
    )
    early, ahead = slider.evaluate(move, 11)
    expect(board).to_have_count(0)
    answer = lab.drawn("paths")[1]["x"]
    assert ahead and early != answer and early == pytest.approx(answer, abs=1e-6)  # as float32s
    assert slider.evaluate(move, 0)[1]  # which Nesterov refuses
    slider.hover()
    expect(lab.text("needs a momentum above 0")).to_be_visible()
    expect(board).to_have_count(0)
    assert lab.drawn("paths")[1]["x"] == answer


def pointer(lab):
    lab.plot().scroll_into_view_if_needed()
    lab.drag_pixels(lab.point(-0.5, 2.6), lab.point(-1.5, 0))
    wait_for(lambda: all(abs(path["x"][0] + 1.5) < 0.03 for path in lab.drawn("paths")))
    expect(lab.page.locator("[data-ahead]")).to_have_count(0)
    path = lab.drawn("paths")[2]
    lab.page.mouse.move(*lab.point(path["x"][3], path["y"][3]))
    expect(lab.plot().locator(".ox-tip")).to_have_text(re.compile(r"step \d+: \(.*\), loss \d"))
    whole = lab.heights()
    lab.drag((0.5, 0.1), (0.9, 0.5))
    wait_for(lambda: lab.heights() != whole)
    lab.plot().locator(".nsewdrag").dblclick()
    wait_for(lambda: lab.heights() == whole)
    assert lab.drawn("paths")[2] == path


def player(lab):
    scrubber = lab.page.get_by_label("Step shown").locator("visible=true")
    expect(lab.page.get_by_role("button", name="Play")).to_be_visible()
    lab.click("Play")
    wait_for(lambda: 10 < int(scrubber.input_value()) < 200)
    lab.click("Pause")
    scrubber.fill("7")
    scrubber.press("ArrowRight")
    expect(lab.text("step 8")).to_be_visible()
    expect(lab.plot().locator(".ox-readout")).to_have_text(
        re.compile("RMSprop.*gradient.*update.*step size.*←")
    )


def exports(lab, folder):
    with lab.page.expect_download() as download:
        lab.click("Image")
    colours = {
        colour for _, colour in Image.open(download.value.path()).convert("RGB").getcolors(10**7)
    }
    assert (0xE6, 0x9F, 0) in colours  # the second racer's
    lab.click("HTML")
    expect(lab.text("Saved as")).to_be_visible()
    offline = lab.open_file(folder / "race.html")
    assert offline.drawn("paths") == lab.drawn("paths")
    offline.page.get_by_label("Step shown").first.fill("5")
    expect(offline.plot().locator(".ox-readout")).to_be_visible()
    assert offline.errors == [] and offline.hosts <= {None}
    offline.page.close()


def surfaces(lab):
    changes(lab, lambda: lab.choose("Surface", "cliff"))
    formula = lab.control("f(x, y) =").locator("input")
    formula.fill("2X^2 + sin(πy")
    formula.press("Enter")
    expect(lab.text("At character 14")).to_be_visible()
    formula.fill("2X^2 + sin(πy)")
    changes(lab, lambda: formula.press("Enter"))
    assert len(changes(lab, lambda: lab.choose("Presets", "Ill-conditioning"))) == 2
    changes(lab, lambda: lab.slide("Rotation", 0.9))
    changes(lab, lambda: lab.type("Condition number", "10"))
    lab.press("Stability map")
    expect(lab.text("theory's limit")).to_be_visible()
    changes(lab, lambda: lab.plot(1).locator(".nsewdrag").click())
    assert lab.control("Momentum value").locator("input").input_value() != "0"
    before = lab.heights(1)
    lab.choose("Up", "Weight decay")
    wait_for(lambda: lab.heights(1) != before)
    lab.press("3-D")
    lab.plot().locator(".gl-container canvas").first.wait_for()


def test_the_playground(tmp_path):
    with notebook(tmp_path, "import optexplore as ox\nox.Playground()") as lab:
        lab.run_cell(0)
        lab.plot(1).wait_for()
        ahead_of_the_kernel(lab)
        racers(lab), pointer(lab), player(lab), exports(lab, tmp_path), surfaces(lab)
        assert lab.errors == []


def test_the_schedule_designer(tmp_path):
    (tmp_path / "mine.yaml").write_text("name: lion\nlr: 0.5\nschedule: linear")
    with notebook(tmp_path, "import optexplore as ox\nox.ScheduleDesigner()", height=800) as lab:
        lab.run_cell(0)
        lab.plot(2).wait_for()
        effect = lab.drawn("paths", 1)
        lab.drag_pixels(lab.point(500, 3e-3), lab.point(300, 1e-3))
        wait_for(lambda: abs(lab.drawn("paths")[1]["y"][300] - 1e-3) < 5e-5)
        assert lab.drawn("paths", 1)[1] != effect[1]
        changes(lab, lambda: lab.page.mouse.click(*lab.point(700, 2e-3)))
        assert (
            changes(lab, lambda: lab.choose("Overlay a schedule", "transformers.linear"))[2]["y"][0]
            == 0
        )
        changes(lab, lambda: lab.type("Num warmup steps", "200"))
        changes(lab, lambda: lab.choose("Follow it with another", "restarts"))
        lab.choose("Part", "1")
        lab.control("Num warmup steps").wait_for()
        changes(lab, lambda: lab.choose("Shape", "one_cycle"))
        changes(lab, lambda: lab.click("Remove"))
        changes(lab, lambda: lab.page.get_by_label("Log scale").check() or lab.type("Steps", "300"))
        lab.control("File").locator("input").fill("mine.yaml")
        lab.control("Overrides").locator("input").fill("betas=[0.8, 0.9], lr=0.001")
        assert len(changes(lab, lambda: lab.click("Load"))) == 4
        for label, text in (("Copy as YAML", "name: lion"), ("Copy as code", "ox.Lion(lr=0.001")):
            lab.click(label)
            expect(lab.text(text)).to_be_visible()
        lab.click("Close")
        lab.click("Send to live training")
        expect(lab.text("Step 300 of 300")).to_be_in_viewport()
        expect(lab.page.locator(".ox-pick:visible", has_text="Lion")).to_be_visible()
        assert lab.errors == []
