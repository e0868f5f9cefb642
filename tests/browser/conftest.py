import os

import pytest

from browser.lab import find_chromium


@pytest.fixture(autouse=True, scope="session")
def needs_a_browser():
    if find_chromium() is None:
        reason = "Chromium is not on PATH. Install it, or name a browser in $CHROMIUM."
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
