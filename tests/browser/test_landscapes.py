import re

import pytest
from playwright.sync_api import expect

from browser.lab import notebook, wait_for

pytestmark = pytest.mark.browser

LIVE = (
    "import optexplore as ox\n(live := ox.LiveTraining('digits-mlp', ox.SGD(lr=0.1), steps=9000))"
)
EXPLORE = "run = live.run\nlive.close()\nox.LandscapeExplorer(run, size=25)"


def test_the_path_moves_over_the_landscape_and_the_explorer_zooms(tmp_path):
    with notebook(tmp_path, LIVE, EXPLORE) as lab:
        lab.run_cell(0)

        def picture():
            return lab.drawn("paths"), lab.heights()

        wait_for(lambda: lab.drawn("paths"))
        path, heights = picture()
        wait_for(
            lambda: all(now != then for now, then in zip(picture(), (path, heights), strict=True))
        )
        expect(lab.text(re.compile(r"It holds \d+% of the path"))).to_be_visible()
        expect(lab.text("running")).to_be_visible()
        lab.press("Sharpness")
        wait_for(lambda: lab.plot().evaluate("el => el.firstChild.data[1]?.y?.at(-1)") == 20)
        lab.slide("Rewind", -0.02)
        expect(lab.text("Fork at 0")).to_be_visible()
        lab.press("Rate finder")
        lab.click("Find learning rate")
        lab.click(re.compile(r"Use \d"))
        expect(lab.text(re.compile("SGD lr=.*, from step 0"))).to_be_visible()
        lab.click("Start")
        wait_for(lambda: lab.step() > 60)

        lab.run_cell(1)
        expect(lab.text(re.compile(r"error \d"))).to_be_visible()
        whole = lab.heights()
        lab.drag((0.4, 0.4), (0.6, 0.6))
        wait_for(lambda: lab.heights() != whole)
        lab.click("Spectrum")
        expect(lab.text("Spectrum from")).to_be_visible()
        lab.press("3-D")
        lab.plot().locator(".gl-container canvas").first.wait_for()
        assert lab.errors == []
