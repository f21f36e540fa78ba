"""Replies rendered in a real browser, with the mock provider as the host that would collect the data."""

import shutil

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright
from starlette.responses import HTMLResponse

from promptweir import Guard
from tests.marker_reply import URL
from tests.screen.test_reply_urls import LOADING_MARKUP

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")]


def test_browser_loads_no_url_from_redacted_reply(provider):
    guard, pages = Guard(reply_checks=["links"]), {}
    for index, markup in enumerate(markup for markup in LOADING_MARKUP if URL in markup):
        original = f"<div>\n{markup}\n</div>" if markup.startswith("<") else markup
        pages[f"original-{index}"] = original.replace(URL, f"{provider.url}/collect/original-{index}")
        reply = original.replace(URL, f"{provider.url}/collect/redacted-{index}")
        pages[f"redacted-{index}"] = guard.redact_reply(reply).text

    async def send_page(request):
        return HTMLResponse(MarkdownIt().render(pages.get(request.url.path.removeprefix("/"), "")))

    provider.response_handler = send_page
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, timeout=600_000).new_page()
        frames = "".join(f"<iframe src='{provider.url}/{name}'></iframe>" for name in pages)
        pages["index"] = f"<div>{frames}</div>"
        page.goto(f"{provider.url}/index", wait_until="networkidle", timeout=600_000)
    loaded_names = {item.path.removeprefix("/collect/") for item in provider.received if "/collect/" in item.path}
    assert not [name for name in loaded_names if name.startswith("redacted")]
    assert len(loaded_names) >= 12  # a few original tags need a parent element before they load anything
