import re

import pytest
from playwright.sync_api import expect

from browser.lab import notebook, wait_for

pytestmark = pytest.mark.browser


def test_results_fill_in_and_a_trial_opens_in_live_training(tmp_path):
    with notebook(tmp_path, "import optexplore as ox\nox.app('spirals')") as lab:
        lab.run_cell(0)
        lab.page.get_by_role("tab", name="Arena").click()
        expect(lab.text(re.compile(r"About \d+ seconds"))).to_be_visible()
        lab.click("Cancel")
        lab.page.get_by_label("RMSprop").uncheck()
        lab.click("More optimizers")
        lab.page.get_by_label("Muon").check()
        lab.type("Steps", "80")
        lab.type("Seeds", "3")
        lab.click(re.compile("Resume|Start"))
        expect(lab.text(re.compile("wins, with|It is a tie"))).to_be_visible()
        expect(lab.page.locator(".ox-board")).to_contain_text("Muon")
        expect(lab.plot(1).locator(".legend")).to_contain_text("Lion")

        lab.press("Parallel coordinates")
        expect(lab.plot(1).locator(".scatterlayer .trace")).to_have_count(16)
        expect(lab.plot(1).locator(".colorbar")).to_be_visible()
        lab.press("Heat map")
        first = wait_for(lambda: lab.heights(1))
        lab.choose("of", "Lion")
        expect(lab.plot(1).locator(".annotation")).to_contain_text("Lion")
        wait_for(lambda: lab.heights(1) != first)

        for label, name in (
            ("Config", "(winner|tied).yaml"),
            ("CSV", "comparison.csv"),
            ("Report", "comparison.html"),
        ):
            lab.click(label)
            expect(lab.text(re.compile(f"Saved as .*{name}"))).to_be_visible()
        report = lab.open_file(tmp_path / "comparison.html")
        report.plot(3).wait_for()
        assert report.errors == [] and report.hosts <= {None}
        report.page.close()

        box = lab.plot(1).locator(".point").nth(8).bounding_box()
        lab.page.mouse.move(box["x"] + 3, box["y"] + 3)
        lab.plot(1).locator(".hovertext").wait_for()
        lab.page.mouse.down(), lab.page.mouse.up()
        expect(lab.text("Step 80 of 80")).to_be_visible()
        expect(lab.page.locator(".ox-pick:visible", has_text="Lion")).to_be_visible()

        lab.page.get_by_role("tab", name="Arena").click()
        lab.click("Scale up")
        expect(lab.page.locator(".legend", has_text="hidden 16")).to_be_visible()
        assert lab.errors == []
