"""Chromium, for the tests of one module."""

import os
import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFF_THE_NETWORK = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
MARKS = [
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="chromium is not on PATH"),
    pytest.mark.asyncio(loop_scope="module"),
]
expect.set_options(timeout=30_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    assert CHROMIUM, "chromium is not on PATH"
    async with async_playwright() as playwright:
        launched = await playwright.chromium.launch(executable_path=CHROMIUM, args=OFF_THE_NETWORK)
        yield launched
        await launched.close()
