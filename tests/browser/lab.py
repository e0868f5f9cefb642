"""Starting JupyterLab as a user would, and driving it in headless Chromium."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlparse

import psutil
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)
SLOW = "[anywidget] Failed to initialize model"  # on a busy machine; static/listen.js recovers
COMMAND = [Path(sys.executable).with_name("optexplore"), "lab"]


def find_chromium():
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


@contextlib.contextmanager
def serve(command, scratch, cwd=None):
    """Run a launcher with its own Jupyter folders. Gives the process and the URL it printed."""
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR", "OPTEXPLORE_HOME")
    env = {**os.environ, **{name: str(scratch / name.lower()) for name in folders}}
    flags = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--LabApp.expose_app_in_browser=True",
    ]
    log = scratch / "lab.log"
    with log.open("w") as output:
        process = psutil.Popen(
            [*command, *flags], cwd=cwd, env=env, stdout=output, stderr=subprocess.STDOUT
        )
    try:

        def url():
            assert process.poll() is None, log.read_text()
            return re.search(r"http://127\.0\.0\.1:\d+/\S*token=\w+", log.read_text())

        yield process, wait_for(url, 900).group()
    finally:
        if process.poll() is None:
            family = [process, *process.children(recursive=True)]
            process.terminate()
            for survivor in psutil.wait_procs(family, timeout=15)[1]:
                survivor.kill()


def workers(server):
    """The live worker processes under a server."""
    found = []
    for process in server.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * ("optexplore.worker.server" in " ".join(process.cmdline()))
    return found


class Lab:
    """A JupyterLab page, with the errors that it has logged and the hosts that it has asked."""

    def __init__(self, page):
        self.page, self.errors, self.hosts = page, [], set()
        page.set_default_timeout(60_000)
        page.on("console", lambda m: m.type == "error" and self.errors.append(m.text))
        page.on("pageerror", lambda error: SLOW in str(error) or self.errors.append(str(error)))
        page.on("request", lambda request: self.hosts.add(urlparse(request.url).hostname))

    def command(self, name, **arguments):
        script = "([name, args]) => { window.jupyterapp.commands.execute(name, args); }"
        self.page.evaluate(script, [name, arguments])

    def open(self, path):
        self.page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")
        self.command("docmanager:open", path=path)
        self.page.wait_for_function(
            """path => { const w = window.jupyterapp.shell.currentWidget;
                return w?.context?.path === path
                    && w.sessionContext.session?.kernel?.status === 'idle' }""",
            arg=path,
        )

    def open_file(self, path):
        """A page of its own, on an HTML file."""
        other = Lab(self.page.context.browser.new_page())
        other.page.goto(path.as_uri())
        return other

    def run_cell(self, index):
        self.page.evaluate(
            "i => { jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index
        )
        self.command("notebook:run-cell")

    def text(self, pattern):
        return self.page.get_by_text(pattern).locator("visible=true").first

    def click(self, label):
        found = self.page.get_by_role("button", name=label).locator("visible=true")
        found.first.click()

    def press(self, label):
        """Click a dashboard's own button, which has just this name."""
        board = self.page.locator(".ox-dashboard")
        board.get_by_role("button", name=label, exact=True).locator("visible=true").first.click()

    def copied(self):
        """The text in the code box."""
        return self.page.locator(".ox-code:visible pre").inner_text()

    def control(self, label):
        name = self.page.locator(".widget-label", has_text=re.compile(f"^{re.escape(label)}$"))
        return self.page.locator(".widget-inline-hbox:visible", has=name).first

    def slide(self, label, share):
        """Drag a slider's handle to a share of its track."""
        control = self.control(label)
        control.locator(".noUi-handle").hover()
        track = control.locator(".noUi-base").bounding_box()
        self.page.mouse.down()
        self.page.mouse.move(track["x"] + share * track["width"], track["y"], steps=3)
        self.page.mouse.up()

    def type(self, label, value):
        box = self.control(f"{label} value").locator("input")
        box.fill(value)
        box.press("Enter")

    def choose(self, label, option):
        self.control(label).locator("select").select_option(label=option)

    def plot(self, index=0):
        return self.page.locator(".ox-plot[data-ready]:visible").nth(index)

    def drawn(self, kind="traces", index=0):
        """What a plot is showing, as lists of numbers."""
        script = """(el, kind) => (el.oxFrame[kind] ?? []).map(
            t => ({name: t.name, axis: t.yaxis, x: Array.from(t.x), y: Array.from(t.y)}))"""
        return self.plot(index).evaluate(script, kind)

    def heights(self, index=0):
        """The grid of a plot's contour or heat map."""
        script = "el => Array.from(el.firstChild.data[0]?.z ?? [], row => Array.from(row, String))"
        return self.plot(index).evaluate(script)

    def point(self, x, y, index=0):
        """The page's pixel for a point of a plot."""
        script = """(el, [x, y]) => { const {xaxis: a, yaxis: b} = el.firstChild._fullLayout;
            const box = el.getBoundingClientRect();
            return [box.left + a._offset + a.c2p(x), box.top + b._offset + b.c2p(y)] }"""
        return self.plot(index).evaluate(script, [x, y])

    def drag(self, start, end, index=0):
        """Drag across a plot, between places given as shares of its width and height."""
        self.plot(index).scroll_into_view_if_needed()
        box = self.plot(index).locator(".nsewdrag").bounding_box()
        self.drag_pixels(
            *((box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end))
        )

    def drag_pixels(self, start, end):
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=5)
        self.page.mouse.up()

    def step(self):
        status = self.text(re.compile(r"^Step [\d,]+")).inner_text()
        return int(status.split()[1].replace(",", ""))

    def tags(self, index=0):
        """The names that a plot has written beside its paths."""
        tags = self.plot(index).evaluate("el => el.oxTags")
        return {tag["words"]: tag.get("remark") for tag in tags}


@contextlib.contextmanager
def browse(url, width=1280, height=800):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        lab = Lab(browser.new_page(viewport={"width": width, "height": height}))
        lab.page.goto(url)
        yield lab
        browser.close()


def write_notebook(path, *cells):
    code = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    notebook = {
        "cells": [{**code, "id": f"c{i}", "source": text} for i, text in enumerate(cells)],
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(notebook))


@contextlib.contextmanager
def notebook(scratch, *cells, width=1280, height=1400):
    """`optexplore lab`, open on a notebook of these cells."""
    write_notebook(scratch / "start.ipynb", *cells)
    with serve([*COMMAND, scratch], scratch) as (server, url), browse(url, width, height) as lab:
        lab.server = server
        lab.open("start.ipynb")
        lab.page.evaluate("jupyterapp.shell.collapseLeft()")
        yield lab
