"""A saved diagnosis, opened on a phone with no network."""

import itertools

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from torch import nn

import optexplore as ox
from browser.lab import find_chromium


@pytest.mark.browser
def test_a_saved_diagnosis_draws_offline_and_fits(tmp_path):
    x, y = torch.rand(64, 1, 8, 8) * 1e-19, torch.arange(64) % 2
    x[:5, 0, 3] = torch.nan
    task = ox.Task(nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), (x, y), batch_size=64)
    ox.diagnose(ox.Run(task, "sgd", 5).advance()).save(tmp_path / "x.html", examples=True)
    with sync_playwright() as playwright:
        browser, trouble = playwright.chromium.launch(executable_path=find_chromium()), []
        page = browser.new_page(viewport={"width": 390, "height": 800}, offline=True)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("requestfailed", lambda request: trouble.append(request.url))
        page.goto((tmp_path / "x.html").as_uri())
        expect(page.locator(".ox-plot[data-ready]")).to_have_count(2)
        captions = page.locator(".ox-plot").first.locator(".annotation-text").all()
        assert ["8 NaN" in each.text_content() for each in captions] == [True] * 5 + [False] * 3
        for a, b in itertools.combinations((each.bounding_box() for each in captions), 2):
            assert a["x"] + a["width"] < b["x"] or a["y"] + a["height"] < b["y"]
        assert page.evaluate("document.documentElement.scrollWidth") == 390 and not trouble
