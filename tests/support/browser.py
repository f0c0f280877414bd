"""Real Chromium, kept off the network, and HTTP clients of the dashboard."""

import html
import re
import shutil
from contextlib import asynccontextmanager

import httpx2
import pytest

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@asynccontextmanager
async def chromium():
    api = pytest.importorskip("playwright.async_api", reason="The playwright package is not installed.")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH.")
    api.expect.set_options(timeout=60_000)
    async with api.async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=QUIET)
        try:
            yield browser
        finally:
            await browser.close()


async def visit(page, address):
    """Go to another page of the dashboard, and wait until it is shown."""
    await page.evaluate("address => { document.querySelector('main').remove(); location.hash = address }", address)
    await page.locator("main").wait_for(timeout=60_000)


def operator_client(link):
    base, token = link.split("#token=")
    headers = {"Authorization": f"Bearer {token}"}
    return httpx2.AsyncClient(base_url=base, headers=headers, trust_env=False, verify=False, timeout=60)


def visible_text(page):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page.partition("</main>")[0])).split())


async def rendered(browser, file):
    """The page once its scripts have run, without those scripts' own text."""
    async with await browser.new_page() as page:
        await page.goto(file.as_uri(), timeout=120_000)
        return (await page.content()).partition("</main>")[0]
