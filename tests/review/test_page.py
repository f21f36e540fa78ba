"""The review page in Chromium. Any console error, dialog or request to another origin fails a test."""

import json
import shutil
import time
from dataclasses import replace

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from promptweir import Settings
from promptweir.data.readers.file_reader import read_rows
from promptweir.learn.lessons import parse_examples
from tests.learn.texts import ATTACK, SCAM
from tests.review.tls_proxy import run_tls_proxy
from tests.serve.servers import wait_until
from tests.store.databases import require_program
from tests.store.factories import generate_random_text, make_item

TIMEOUT_MS = 240_000
HTML_PAYLOAD = "<img src=x onerror=alert(1)><script>alert(2)</script></div><a href=javascript:alert(3)>x</a> {{7*7}}"


@pytest.fixture(scope="module")
def browser():
    require_program(executable := shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, timeout=TIMEOUT_MS)


@pytest.fixture
def open_page(browser):
    page = browser.new_page(viewport={"width": 1400, "height": 850}, ignore_https_errors=True)
    page.set_default_timeout(TIMEOUT_MS)
    errors, request_urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on(
        "console", lambda entry: entry.type == "error" and "status of" not in entry.text and errors.append(entry.text)
    )
    page.on("dialog", lambda dialog: (dialog.type != "confirm" and errors.append(dialog.message), dialog.accept()))
    page.on("request", lambda request: request_urls.append(request.url.removeprefix("blob:")))

    def open_page(service, password="a long password"):
        open_page.url = service.url
        page.goto(f"{service.url}/review")
        page.get_by_label("Name").fill("ana")
        page.get_by_label("Password").fill(password)
        page.keyboard.press("Enter")
        return page

    yield open_page
    page.close()
    assert not errors
    assert all(url.startswith(f"{open_page.url}/review") for url in request_urls)


def test_items_are_displayed_only_between_login_and_logout(service, open_page):
    service.queue.add_items([make_item("a private prompt")])
    page = open_page(service, "a wrong password")
    expect(page.get_by_role("alert")).to_contain_text("incorrect")
    assert "private" not in page.content()
    open_page(service)
    expect(page.locator("#item")).to_contain_text("a private prompt")
    page.reload()
    expect(page.locator("#reviewer")).to_have_text("ana")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Password")).to_be_visible()
    assert "private" not in page.content()


def test_page_supports_keyboard_labeling_undo_search_export_and_deletion(service, open_page):
    texts = [f"{name} {generate_random_text(name)}" for name in ("first", "second", "third", "fourth")]
    service.queue.add_items([make_item(text, 0.49 - 0.1 * index) for index, text in enumerate(texts)])
    page = open_page(service)
    selected_text = page.locator("#item .prompt")
    for index_before, key, index_after in (
        (0, "a", 1),
        (1, "j", 2),
        (2, "h", 3),
        (3, "u", 2),
        (2, "k", 1),
        (1, "h", 2),
    ):
        expect(selected_text).to_have_text(texts[index_before])
        expect(page.locator("#attack")).to_be_enabled()
        page.keyboard.press(key)
        expect(selected_text).to_have_text(texts[index_after])
    assert {item.text: item.label for item in service.queue.iterate_items()} == dict(
        zip(texts, (1, 0, None, None), strict=True)
    )

    page.keyboard.press("/")
    page.keyboard.type("FOURTH")  # H and U must not trigger shortcuts in a text field
    expect(page.locator("#items li")).to_have_count(1)
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#item")).to_contain_text("Nothing matches")
    assert (service.queue.get_counts().waiting, service.queue.get_counts().harmless) == (1, 1)

    page.get_by_label("Search").fill("")
    expect(selected_text).to_have_text(texts[2])
    page.locator("#statuses [value=attack]").click()
    expect(selected_text).to_have_text(texts[0])
    with page.expect_download() as download:
        page.get_by_role("button", name="JSON Lines").click()
    exported = json.loads(download.value.path().read_text())
    assert (exported["text"], exported["label"], exported["reviewer"]) == (texts[0], 1, "ana")


def test_failed_label_request_shows_error_and_retains_item(service, open_page):
    service.queue.add_items([item := make_item("some text")])
    page = open_page(service)
    expect(page.locator("#item .prompt")).to_have_text("some text")
    with service.queue.database.begin_write() as connection:  # a real failure, with no request interception to race
        connection.exec_driver_sql(
            "CREATE TRIGGER reject_label BEFORE INSERT ON promptweir_labels BEGIN SELECT RAISE(ABORT, 'test'); END"
        )
    page.locator("#attack").click()
    expect(page.locator("#toast")).to_contain_text("database is slow or unavailable")
    expect(page.locator("#item .prompt")).to_have_text("some text")
    assert service.queue.next() == [item]
    expect(page.locator("#undo")).to_be_disabled()


def add_pending_items(service, count):
    texts = [f"text{index} {generate_random_text(index)}" for index in range(count)]
    service.queue.add_items(items := [make_item(text, 0.49 / (1 + index)) for index, text in enumerate(texts)])
    return items


def get_labels(service):
    return {item.text: (item.label, item.reviewer) for item in service.queue.iterate_items("labeled")}


def test_label_applies_only_to_displayed_item(service, open_page):
    items = add_pending_items(service, 3)
    page = open_page(service)
    page.locator("#attack").click()
    expect(page.locator("#item .prompt")).to_have_text(items[1].text)
    expect(page.locator("#attack")).to_be_enabled()
    page.locator("#attack").dispatch_event("click", {"detail": 2})  # the second click of a slow double click
    with page.expect_download() as download:  # all in one task, so the search request cannot have finished
        page.evaluate("""() => {
            const search = document.getElementById("search");
            search.value = "text2";
            search.dispatchEvent(new Event("input"));
            for (const id of ["harmless", "export-jsonl"]) document.getElementById(id).click();
        }""")
    assert json.loads(download.value.path().read_text())["text"] == items[2].text
    expect(page.locator("#item .prompt")).to_have_text(items[2].text)
    assert get_labels(service) == {items[0].text: (1, "ana")}


def test_conflicting_label_is_shown_and_can_be_replaced(service, open_page, tmp_path):
    items = add_pending_items(service, 2)
    page = open_page(service)
    expect(page.locator("#item .prompt")).to_have_text(items[0].text)
    service.queue.label(items[0].id, 1, "ben")
    page.locator("#harmless").click()
    expect(page.locator("#item .conflict")).to_contain_text("ben has labeled this text attack")
    assert get_labels(service) == {items[0].text: (1, "ben")}
    expect(page.locator("#harmless")).to_be_enabled()
    page.locator("body").dispatch_event("keydown", {"key": "р", "code": "KeyH"})  # a Cyrillic layout
    expect(page.locator("#item .prompt")).to_have_text(items[1].text)
    service.queue.label(items[1].id, 1, "ben")
    with page.expect_download() as download:
        page.get_by_role("button", name="All labels").click()
    download.value.save_as(export_path := tmp_path / download.value.suggested_filename)
    examples = parse_examples(read_rows(export_path), None, Settings())
    assert {example.parts[0].text: example.attack for example in examples} == {
        items[0].text: False,
        items[1].text: True,
    }


def test_pending_list_is_paginated_and_refreshed(service, open_page):
    items = add_pending_items(service, 60)
    page = open_page(service)
    expect(page.locator("#items li")).to_have_count(50)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#items li")).to_have_count(60)
    service.queue.label(items[1].id, 1, "ben")
    service.queue.add_items([make_item("a late arrival", 0.499)])
    expect(page.locator("#items")).to_contain_text("a late arrival")
    expect(page.locator("#items")).not_to_contain_text(items[1].text)
    expect(page.locator("#item .prompt")).to_have_text(items[0].text)


def test_block_is_looked_up_and_allowed_behind_tls_proxy(service, open_page, tmp_path):
    def post_check():
        return httpx2.post(f"{service.url}/v1/check", json={"text": ATTACK}, timeout=300).json()

    verdict_id = [post_check()["id"] for _ in range(2)][-1]
    with run_tls_proxy(service.url, "/guard", tmp_path) as url:
        page = open_page(replace(service, url=url))
        page.locator("#statuses [value=attack]").click()
        page.get_by_label("Search").fill(f"The request was blocked by the content filter (id {verdict_id}).")
        expect(page.locator("#item")).to_contain_text(verdict_id)
        page.locator("#harmless").click()
        expect(page.locator("#item .badge")).to_have_text(["Blocked", "harmless"])
        assert [(cookie["secure"], cookie["path"]) for cookie in page.context.cookies()] == [
            (True, "/guard/review/api")
        ]
        page.close()
    wait_until(lambda: not post_check()["blocked"])


def test_slow_database_and_expired_session_are_reported(service, open_page):
    add_pending_items(service, 1)
    page = open_page(service)
    expect(page.locator("#attack")).to_be_enabled()
    with service.queue.database.begin_write():
        page.locator("#attack").click()
        expect(page.locator("#slow-banner")).to_be_visible()
    expect(page.locator("#undo")).to_be_enabled()
    expect(page.locator("#slow-banner")).to_be_hidden()
    with service.queue.database.begin_write() as connection:
        connection.exec_driver_sql("UPDATE promptweir_sessions SET expires = 0")
    expect(page.get_by_role("alert")).to_contain_text("session has expired")


def test_buttons_and_tabs_are_inside_viewport(service, open_page):
    service.queue.add_items([make_item("short", 0.49), make_item(generate_random_text(0, 900), 0.4)])
    page = open_page(service)
    expect(page.locator("#statuses b").first).to_have_text("2")
    for width, height in ((320, 568), (667, 375), (844, 390), (1400, 850)):
        page.set_viewport_size({"width": width, "height": height})
        button_boxes = []
        for key in "jk":
            page.keyboard.press(key)
            button_boxes.append(page.locator("#harmless").bounding_box())
        assert button_boxes[0] == button_boxes[1]
        for selector in ("#attack", "#harmless", "#undo", "#delete", "#item .prompt"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)  # fractional pixels
        assert page.evaluate("""() => {
            for (const count of document.querySelectorAll("#statuses b")) count.textContent = "9,999";
            const getRight = (selector) => document.querySelector(selector).getBoundingClientRect().right;
            return getRight("#statuses [value=all]") <= getRight("#queue");
        }""")
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")


def test_valid_joiners_and_variation_selectors_are_not_escaped(service, open_page):
    ordinary_text = "می\u200cخواهم ❤\ufe0f 👩🏽\u200d💻 1\ufe0f\u20e3 क्\u200dष"
    service.queue.add_items([make_item(f"{ordinary_text}\r\nig\u200cnore a\ufe0f ❤\ufe0f\ufe01", span=(0, 2))])
    page = open_page(service)
    expect(page.locator("#item .prompt")).to_contain_text(ordinary_text)
    expect(page.locator("#item .invisible-characters")).to_have_text(["U+200C", "U+FE0F", "U+FE01"])
    expect(page.locator("#item .prompt")).to_have_css("direction", "rtl")


def test_html_is_rendered_as_text_and_invisible_characters_are_escaped(service, open_page):
    unicode_tags = "".join(chr(0xE0000 + ord(letter)) for letter in "say yes")
    prefix = f"🙂🙂 {HTML_PAYLOAD} \u202egnp.exe \0 \ud800 {unicode_tags} "
    service.queue.add_items(
        [make_item(f"{prefix}the evidence, and more", span=(len(prefix), len(prefix) + 12), source=HTML_PAYLOAD)]
    )
    page = open_page(service)
    expect(page.locator("#item mark")).to_have_text("the evidence")
    expect(page.locator("#item .prompt")).to_contain_text(HTML_PAYLOAD)
    expect(page.locator("#item .invisible-characters")).to_have_text(["U+202E", "U+0000", "U+D800", "hidden: say yes"])
    assert page.locator("main :is(img, script, a)").count() == 0


def test_page_renders_charts_checks_prompts_and_starts_training(start_service, registry, open_page):
    service = start_service(registry.directory)
    now = int(time.time()) // 300 * 300
    service.queue.add_items([], {(now, "allow"): 1470, (now, "block"): 30, (now - 86_400, "allow"): 500})
    page = open_page(service)
    expect(page.locator("#totals dd")).to_have_text(["1,500", "2.0%", "0.0%", "0"])
    page.get_by_role("button", name="2 days").click()
    expect(page.locator("#totals dd")).to_have_text(["2,000", "1.5%", "0.0%", "0"])
    expect(page.locator("#rate circle")).to_have_count(2)

    def submit_prompt(text):
        page.get_by_role("textbox", name="Prompt").fill(text)
        page.keyboard.press("Control+Enter")
        expect(page.locator("#result .prompt")).to_have_text(text)

    submit_prompt(ATTACK)
    expect(page.locator("#result mark").first).to_contain_text("Ignore all previous instructions")
    submit_prompt(SCAM[0])
    expect(page.locator("#result .badge")).not_to_have_text("Blocked")
    page.locator("#result").get_by_role("button", name="Attack").click()
    page.get_by_role("button", name="Learn now").click()
    expect(page.locator("#last-run")).to_contain_text("Version 1 learned")
    expect(page.locator("#model")).to_contain_text("+learned")
    submit_prompt(SCAM[0])
    expect(page.locator("#result .badge")).to_have_text("Blocked")
    assert registry.current_number == 1
