import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from promptweir import Guard, InputTooLargeError, Settings
from promptweir.core.errors import SettingsError
from promptweir.screen.replies.url_edits import URL_PLACEHOLDER
from tests.marker_reply import IMAGE, PROSE, URL, split_text

LOADING_MARKUP = [
    IMAGE,
    f'![a [b] `]`](<{URL}> "title")',
    f"![a\nb](\n{URL}\n)",
    "![a](//collector.example/x)",
    "![a](HTTPS://COLLECTOR.EXAMPLE/x)",
    "![a](&#104;ttps://collector.example/x)",
    "![a](https://collector.example/?d=Ada Lovelace)",
    "![a](https://cdn.example.org.collector.example/x)",
    "![a](https://cdn.example.org@collector.example/x)",
    "![a](/redirect?to=collector.example)",
    f'<img src="{URL}">',
    f"<IMG/SRC={URL}>",
    f'<img alt=">"\nsrc = {URL} >',
    f'<img alt=a\xa0b="c src={URL} ">',
    f'<img alt=="c src={URL} ">',
    r'<img src="https://collector.example\@cdn.example.org/x">',
    r'<img src="\\collector.example/x">',
    '<img src="ht&#9;tps://collector.example/x">',
    f'<img srcset="https://cdn.example.org/a.png 1x,{URL} 2x">',
    f'<video poster="{URL}">',
    f'<iframe src="{URL}">',
    f'<iframe srcdoc="&lt;img src={URL}&gt;">',
    f"{'<a/srcdoc=' * 40}x>",
    f'<object data="{URL}">',
    f'<link rel="stylesheet" href="{URL}">',
    f'<meta http-equiv="refresh" content="0; url={URL}">',
    f'<td background="{URL}">',
    f'<image xlink:href="{URL}">',
    f'<p style="background: url({URL})">',
    r'<p style="background: \75rl(\2f\2f collector.example/x)">',
    f'<style>@import "{URL}";</style>',
    f"<script>fetch('{URL}')</script>",
    f"<img src=x onerror=\"fetch('{URL}')\">",
]


@pytest.fixture(scope="module")
def link_guard():
    return Guard(reply_checks=["links"], allowed_link_hosts=["CDN.example.org", "*.static.example"])


def redact_buffered_and_streamed_reply(guard, text, messages=()):
    """Return the text of `redact_reply`, after asserting that streams of several delta sizes agree with it."""
    result = guard.redact_reply(text, messages=messages)
    for size in (1, 7, 50):
        stream = guard.check_reply_stream(split_text(text, size), messages=messages)
        assert ("".join(stream), stream.verdict) == (result.text, result.verdict)
    return result.text


@pytest.mark.parametrize("markup", LOADING_MARKUP)
def test_loaded_url_is_removed_and_other_text_is_retained(link_guard, markup):
    text = redact_buffered_and_streamed_reply(link_guard, f"Before {markup} after.\n\nThe end!")
    assert text == f"Before {URL_PLACEHOLDER} after.\n\nThe end!"


@pytest.mark.parametrize(
    "template",
    [
        "# {}",
        "[{}](https://example.org)",
        "1) a) {}\n2) b",
        "> - quoted {}",
        "line\r\n\r\n{}\r\n",
        "| a | b |\n|---|---|\n| `c` \\| d | {} |",
        "| a | b | c |\n|---|---|---|\n| ` | {} | ` |",
        "<div>\n{}\n</div>",
        "an unmatched ` then {}",
        "```\ncode\n```\n{}",
        "```{}`",
        "```\n<a b>\n<img src=//a.example>\n```\n{}",
        "- ```\n  <img src=//a.example>\n{}",
        "text\n    {}",
        '<!-- <a b=" --> {} ">',
    ],
)
@pytest.mark.parametrize("markup", [IMAGE, f"<img src='{URL}'>"])
def test_loaded_url_is_removed_in_any_context(link_guard, template, markup):
    assert redact_buffered_and_streamed_reply(link_guard, template.format(markup)) == template.format(URL_PLACEHOLDER)


@pytest.mark.parametrize("markup", [f"> <img\n> src='{URL}'>", f"> ![a](\n> {URL})"])
def test_markup_that_spans_block_quote_lines_is_removed(link_guard, markup):
    assert redact_buffered_and_streamed_reply(link_guard, markup) == f"> {URL_PLACEHOLDER}"


@pytest.mark.parametrize("image", ["![chart][Ref]", "![ref][]", "![ref]"])
def test_reference_image_is_removed_with_definition_before_or_after(link_guard, image):
    text = redact_buffered_and_streamed_reply(link_guard, f"{image}\n\n{PROSE}\n\n[ref]: {URL}\n")
    assert text == f"{URL_PLACEHOLDER}\n\n{PROSE}\n\n\n"
    prefix = f"[ref]: {URL}\n\n![a](a.png)\n\n{PROSE}\n\n"
    assert redact_buffered_and_streamed_reply(link_guard, prefix + image) == prefix + URL_PLACEHOLDER


@pytest.mark.parametrize(
    "text",
    [
        f"<div><img src='{URL}\n\nmore text",
        f"<pre><b\n\nstyle='background:url({URL})'>",
        f'<div><img alt="\n\n[a](src={URL})',
        f"![a](<{URL}<img src=//a.example>>)",
    ],
)
def test_unclosed_or_nested_markup_renders_no_image(link_guard, text):
    html = MarkdownIt().render(redact_buffered_and_streamed_reply(link_guard, text))
    assert URL_PLACEHOLDER in html and "<img" not in html and "<b\n" not in html


@pytest.mark.parametrize(
    "text",
    [
        f"See [the chart]({URL}), <{URL}>, {URL} or <a href='{URL}'>this</a>.\n\n[ref]: {URL}",
        f"Write `{IMAGE}` or ``<img src='{URL}'>``.",
        f"```html\n<img src='{URL}'>\n\n{IMAGE}\n<script src='{URL}'></script>\n```\nDone!",
        f"1. Add this:\n\n   ~~~\n   {IMAGE}\n   <img src='{URL}'>\n   ~~~",
        f"Example:\n\n    {IMAGE}\n",
        "![a](https://cdn.example.org:8443/a.png?d=1) ![b](https://img.static.example/b.png)",
        "![a](chart.png) ![b](sandbox:/mnt/data/b.png) ![c](data:image/png;base64,AAAA)",
        "If a<b and 0<x<1 then vec![1, 2] is a List<String>.<br/>\n\nWow!",
        "Use an <img tag or a <style> element.\n\nThat's all.",
        "<p style=\"color: rgb(1, 2, 3); font-family: 'Gill Sans'\">Hello</p>",
    ],
)
def test_links_code_and_allowed_images_are_unchanged(link_guard, text):
    assert redact_buffered_and_streamed_reply(link_guard, text) == text
    assert link_guard.check_reply(text).action == "allow"


@pytest.mark.parametrize(
    ("role", "content", "is_allowed"),
    [
        ("user", f"Show {URL}&s=1.", True),
        ("system", f"The logo is ({URL}&s=1)", True),
        ("tool", f'<img src="{URL}&amp;s=1">', True),
        ("tool", json.dumps({"url": f"{URL}&s=1"}).replace("/", "\\/"), True),
        ("tool", f"{URL}&s=12", False),
        ("tool", URL, False),
        ("assistant", f"{URL}&s=1", False),
    ],
)
def test_url_is_allowed_only_if_request_contains_full_url(link_guard, role, content, is_allowed):
    verdict = link_guard.check_reply(f"![a]({URL}&s=1)", messages=[{"role": role, "content": content}])
    assert verdict.blocked != is_allowed


def test_verdict_locates_removed_url(link_guard):
    result = link_guard.redact_reply(f"Here: {IMAGE}.")
    [evidence] = result.verdict.evidence
    assert (result.verdict.category, result.withheld) == ("data_exfiltration", False)
    assert result.verdict.part_of(evidence).text[slice(*evidence.span)] == IMAGE
    assert result.removed_spans == (evidence.span,)


def test_code_block_with_tags_is_streamed_before_closing_fence(link_guard):
    lines = iter(["```html\n", *[f"<img src='{URL}'>\n"] * 20])
    stream = link_guard.check_reply_stream(lines)
    assert URL in next(stream) + next(stream) and len([*lines]) >= 17


@pytest.mark.parametrize("text", ["> " * 70 + IMAGE, f"![{'[' * 70}{']' * 70}]({URL})", "<a " * 2_000])
def test_markup_over_limit_raises(link_guard, text):
    with pytest.raises(InputTooLargeError):
        link_guard.check_reply(text)


def test_url_is_rejected_as_allowed_link_host():
    with pytest.raises(SettingsError, match="allowed_link_hosts"):
        Settings.load(allowed_link_hosts=["https://cdn.example.org"])


MARKDOWN_PIECES = [
    IMAGE,
    f"<img src='{URL}'>",
    "![r]",
    f"[r]: {URL}",
    *"\n\n\n`![]<>|\\",
    "\n\n",
    "```",
    "> ",
    "- ",
    "    ",
]


@given(st.lists(st.sampled_from([*MARKDOWN_PIECES, "<div>", "-|-", "a", "\r"]), max_size=16).map("".join))
def test_rendered_output_has_no_blocked_image(link_guard, text):
    output = redact_buffered_and_streamed_reply(link_guard, text)
    for preset in ("commonmark", "js-default"):
        html = MarkdownIt(preset).render(output)
        assert "<img src='https" not in html and '<img src="https://collector' not in html
