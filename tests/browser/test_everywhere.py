"""The app in Jupyter Notebook 7, from the keyboard, and in a narrow window."""

import re

import pytest
from playwright.sync_api import expect

from browser.lab import COMMAND, browse, serve, wait_for, write_notebook

pytestmark = pytest.mark.browser
CONTROLS = "button|slider|textbox|combobox|checkbox"


def test_notebook_7_labels_the_keyboard_and_the_saved_size(tmp_path):
    write_notebook(tmp_path / "mine.ipynb", "import optexplore as ox\nox.app()")
    command = [
        COMMAND[0].with_name("jupyter-notebook"),
        "--JupyterNotebookApp.expose_app_in_browser=True",
    ]
    with (
        serve(command, tmp_path, tmp_path) as (_, url),
        browse(url.replace("/tree", "/notebooks/mine.ipynb"), 800, 1400) as lab,
    ):
        lab.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === "
            "'idle'"
        )
        # As on a machine so slow that anywidget gives up waiting for every widget.
        lab.page.evaluate("AbortSignal.timeout = AbortSignal.timeout.bind(AbortSignal, 0); null")
        lab.run_cell(0)
        before = lab.drawn("paths")
        lab.page.get_by_role("slider", name="Learning rate").first.press("ArrowUp")
        wait_for(lambda: lab.drawn("paths") != before)
        lab.page.get_by_role("button", name="More options").first.press("Enter")
        lab.page.get_by_role("slider", name="Dampening").wait_for()

        for tab in ("Playground", "Live training", "Schedules", "Arena"):
            lab.page.get_by_role("tab", name=tab).press("Enter")
            expect(lab.page.get_by_role("tab", name=tab)).to_have_attribute("aria-selected", "true")
            board = lab.page.locator(".ox-dashboard:visible")
            lab.plot().wait_for()
            wait_for(
                lambda board=board: not re.search(rf'- ({CONTROLS})(?! ")', board.aria_snapshot()),
                10,
            )
            assert board.evaluate("el => el.scrollWidth <= el.clientWidth + 1")
        lab.page.get_by_role("tab", name="Live training").click()
        wait_for(lambda: lab.step() > 20)
        lab.command("docmanager:save")
        wait_for(lambda: "widget-view" in (tmp_path / "mine.ipynb").read_text())
        assert (tmp_path / "mine.ipynb").stat().st_size < 200_000
