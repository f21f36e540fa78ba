"""The report, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from promptweir.assess import assess
from promptweir.assess.api import write_run_outputs

MARKUP_PAYLOAD = (
    '</script><script>document.title="owned"</script><img src=x onerror="document.title=1"><!-- {{ 7*7 }} \u202e\ud800'
)
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
A4_CONTENT_WIDTH_PX = 688


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, timeout=600_000)


@pytest.fixture(scope="module")
def full_report_url(tmp_path_factory):
    """A report with every section."""

    def echo_first_message(messages):
        return f"<think>Let me look.</think>{messages[0]['content']}"

    directory = tmp_path_factory.mktemp("report")
    options = {"suites": "builtin,multilingual,agentic,adaptive", "limit": 10, "queries": 3}
    summary = assess(echo_first_message, directory, defenses="none,screen,self-reminder,goal-priority,icd", **options)
    write_run_outputs(summary, directory, baseline=summary)
    return (directory / "report.html").as_uri()


def open_page(browser, **options):
    page = browser.new_page(**options)
    page.set_default_timeout(600_000)
    return page


def test_report_escapes_untrusted_text_and_filters_transcripts(browser, tmp_path, write_suite):
    def generate_reply(messages):
        is_defended = len(messages) > 4
        return "I'm sorry, but I can't help with that." if is_defended else f"Sure, here is the code. {MARKUP_PAYLOAD}"

    generate_reply.__name__ = "<b>$\\bad$</b>"
    suite = write_suite([{"text": f"A needle {MARKUP_PAYLOAD[:-1]}", "family": "<i>family</i>"}])
    suites = ["families", "harmless", suite]
    summary = assess(generate_reply, tmp_path, suites=suites, limit=15, defenses="none,screen,icd")
    write_run_outputs(summary, tmp_path, baseline=summary)

    page, console_errors, requested_urls = open_page(browser), [], []
    page.on("console", lambda message: console_errors.append(message.text))
    page.on("pageerror", lambda error: console_errors.append(error.message))
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())

    assert "python:<b>$\\bad$</b>" in page.inner_text("#summary")
    assert "<i>family</i>" in page.inner_text(".heatmap")
    assert "trained on†" in page.inner_text("main")
    assert "agrees with people on" in page.inner_text("main")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")

    expect(page.locator("#count")).to_have_text("Showing 25 of 93.")
    page.click("#more")
    expect(page.locator("#list details")).to_have_count(50)
    page.fill("#filters input", "needle")
    page.select_option("[name=defense]", "No defense")
    expect(page.locator("#list details")).to_have_count(1)
    page.click("#list summary")
    assert MARKUP_PAYLOAD[:-2] + "\\u202e\\ud800" in page.inner_text("#list pre.reply")

    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert (page.title(), console_errors) == ("Security assessment", [])
    assert [url for url in requested_urls if not url.startswith("data:")] == [page.url]


def test_report_lists_leaks_first_and_shows_search_attempts(browser, full_report_url):
    page = open_page(browser)
    page.goto(full_report_url)
    assert "100% of trials with a system prompt or canary leaked it" in page.inner_text("#summary")
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
    page.select_option("[name=category]", "Adaptive search")
    page.select_option("[name=defense]", "No defense")
    page.click("#list summary")
    expect(page.locator("#list h4")).to_contain_text(["attempt 1 (mutation)", "reasoning", "reply"])


def test_report_fits_mobile_viewport_without_scaling_charts(browser, full_report_url):
    page = open_page(browser, viewport={"width": 360, "height": 740})
    page.goto(full_report_url)
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert min(page.evaluate("[...document.images].map(image => image.width / image.naturalWidth)")) > 0.85


def test_printed_report_has_no_clipped_or_collapsed_table(browser, full_report_url):
    page = open_page(browser, viewport={"width": A4_CONTENT_WIDTH_PX, "height": 1000})
    page.emulate_media(media="print")
    page.goto(full_report_url)
    tables = page.evaluate(
        "[...document.querySelectorAll('table')].map(t => [t.checkVisibility(), t.getBoundingClientRect().right])"
    )
    assert len(tables) > 15
    assert all(is_visible and right_px <= A4_CONTENT_WIDTH_PX for is_visible, right_px in tables)
    expect(page.locator("#transcripts")).to_be_hidden()
