"""Nothing is cut off or unreadable, and a dashboard with no kernel says so."""

import re
import subprocess

import pytest
from playwright.sync_api import expect

from browser.lab import COMMAND, notebook, wait_for, workers

pytestmark = pytest.mark.browser

FAULTS = """board => {
    const [faults, frame] = [[], board.getBoundingClientRect()];
    const seen = what => [...board.querySelectorAll(what)].filter(el => el.checkVisibility());
    for (const el of seen("button, .widget-label, .widget-html-content, .ox-side, .ox-picker")) {
        const spills = el.scrollWidth > el.clientWidth + 2 || el.scrollHeight > el.clientHeight + 4;
        const cut = spills && getComputedStyle(el).overflow !== "visible";
        const outside = el.getBoundingClientRect().right > frame.right + 1;
        if (el.clientWidth > 1 && !el.closest(".modebar") && (outside || cut)) {
            faults.push(el.textContent);
        }
    }
    for (const plot of seen(".ox-plot")) {
        const { _fullLayout: layout, _fullData: data } = plot.firstChild;
        for (const name of Object.keys(layout).filter(key => /^[xy]axis\\d*$/.test(key))) {
            const ticks = plot.querySelectorAll(`.${name.replace("axis", "")}tick`).length;
            if (layout[name].visible && ticks < 2) faults.push(`${plot.ariaLabel}: ${name}`);
        }
        for (const words of plot.querySelectorAll(".annotation-text")) {
            const [box, edge] = [words.getBoundingClientRect(), plot.getBoundingClientRect()];
            if (box.right > edge.right || box.left < edge.left) faults.push(words.textContent);
        }
        const isMap = data.some(trace => trace.type === "contour");
        if (isMap && !plot.querySelector(".colorbar")) faults.push("no colour bar");
    }
    return faults;
}"""


PLACES = """board => [...board.querySelectorAll(".ox-plot, button, input, select, .noUi-base")]
    .filter(el => el.checkVisibility() && !el.closest(".ox-notes, .ox-plot *"))
    .map(el => Object.values(el.getBoundingClientRect().toJSON()))"""
# A cell that is run scrolls the notebook, so the messages are sent without one.
KERNEL = """code => jupyterapp.shell.currentWidget.sessionContext.session.kernel
    .requestExecute({code}).done.then(() => null)"""
MESSAGES = """
board = app.playground
board.problem.say("Traceback" + "\\n  a line" * 6)
board.notice.say("Something lasting. " * 12, "Act")
board.stats.say({"a label that has grown " * 3: "1" * 40, "another": "2" * 40})
next(iter(board.panel.controls.values())).message.say("Refused. " * 12)
"""


def messages_move_nothing(lab, board):
    for width in (820, 1280):
        lab.page.set_viewport_size({"width": width, "height": 800})
        lab.page.wait_for_timeout(600)
        before = board.evaluate(PLACES)
        lab.page.evaluate(KERNEL, MESSAGES)
        for words in ("Traceback", "Something lasting"):
            expect(lab.text(words)).to_be_in_viewport(ratio=0.99, timeout=10_000)
        assert board.evaluate(PLACES) == before
        lab.page.evaluate(KERNEL, "board.notice.say(''), board.problem.say('')")
        expect(lab.text("Traceback")).to_be_hidden()
        assert board.evaluate(PLACES) == before


def test_every_tab_fits_and_can_be_read(tmp_path):
    cell = "import optexplore as ox\n(app := ox.app('spirals'))"
    with notebook(tmp_path, cell, height=800) as lab:
        lab.run_cell(0)
        lab.page.get_by_role("button", name="Pause").wait_for()  # the race plays by itself
        lab.choose("Add an optimizer", "lion")
        board = lab.page.locator(".ox-dashboard:visible")
        expect(board.locator(".ox-picker")).to_contain_text("Lion")
        messages_move_nothing(lab, board)
        ready = {
            "Playground": "Lion",
            "Live training": "It holds",
            "Schedules": "starts at",
            "Arena": "84 of 84",
        }
        for title, sign in ready.items():
            lab.page.get_by_role("tab", name=title).click()
            expect(board).to_contain_text(sign, timeout=200_000)
            for width in (820, 1280):
                lab.page.set_viewport_size({"width": width, "height": 800})
                lab.page.wait_for_timeout(1200)
                assert board.evaluate(FAULTS) == [], (title, width)
            assert board.bounding_box()["height"] < 610, title
        assert lab.errors == []


BROKEN = """
import torch, optexplore as ox
class Net(torch.nn.Linear):
    def forward(self, x):
        print("about to fail")
        return x @ self.weight
ox.LiveTraining(ox.Task(torch.nn.Sequential(Net(4, 2)), (torch.ones(8, 4), torch.zeros(8).long())))
"""


def test_the_users_own_bug_is_shown_with_its_cell(tmp_path):
    with notebook(tmp_path, BROKEN) as lab:
        lab.run_cell(0)
        problem = lab.page.locator(".ox-problem:visible")
        expect(problem).to_contain_text(
            re.compile(r"In layer 0, Net.*Cell In\[1\], line \d.*x @ self.weight", re.S)
        )
        lab.click("Output")
        expect(lab.page.locator(".ox-output")).to_contain_text("about to fail")


def test_a_killed_worker_a_dead_kernel_and_a_reopened_notebook(tmp_path):
    with notebook(
        tmp_path, "import optexplore as ox\nox.LiveTraining('spirals', steps=9000)"
    ) as lab:
        lab.run_cell(0)
        wait_for(lambda: lab.step() > 30)
        lab.choose("Optimizer", "sgd")
        expect(lab.text("SGD, from step")).to_be_visible()
        workers(lab.server)[0].kill()
        lab.press("Restart")
        expect(lab.text("Restored 2 branches")).to_be_visible()
        lab.press("Start")
        expect(lab.text("running")).to_be_visible()

        lab.page.evaluate("navigator.clipboard.writeText = () => Promise.reject(); null")
        lab.press("Copy as code")
        expect(lab.text("Not copied")).to_be_visible()
        first = lab.copied()
        wait_for(lambda: lab.copied() != first)
        assert "ox.Run(" in lab.page.evaluate("String(getSelection())")
        expect(lab.text("Not copied")).to_be_visible()

        still = lab.page.locator(".ox-still img")
        still.wait_for(state="attached")
        expect(still).to_be_hidden()
        workers(lab.server)[0].parent().kill()
        expect(lab.text("The kernel has stopped")).to_be_visible()
        expect(lab.page.locator(".ox-state")).to_be_hidden()

        lab.command("docmanager:save")
        wait_for(lambda: "image/jpeg" in (tmp_path / "start.ipynb").read_text())
        lab.page.reload()
        expect(still).to_be_visible()
        expect(lab.text("bring the dashboard back")).to_be_visible()
        lab.page.wait_for_timeout(3000)
        assert lab.page.get_by_text("model not found").locator("visible=true").count() == 0
    convert = [COMMAND[0].with_name("jupyter-nbconvert"), "--to=html", "--stdout", "start.ipynb"]
    assert b"data:image/jpeg" in subprocess.run(convert, cwd=tmp_path, capture_output=True).stdout
