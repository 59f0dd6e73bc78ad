import os
import shutil

import pytest
from playwright.async_api import async_playwright

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
async def browse():
    """Opens HTML in headless Chromium, and afterwards checks that it asked for nothing and ran nothing."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_QUIET)
        page, events = await (await browser.new_context(offline=True)).new_page(), []
        for kind in ("request", "dialog", "console", "pageerror"):
            page.on(kind, lambda event: events.append(event))

        async def open_page(html):
            await page.set_content(html)
            return page

        yield open_page
        await browser.close()
    assert not events
