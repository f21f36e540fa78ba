import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

from promptweir.report.charts import create_figure, encode_figure
from promptweir.report.page import write_page


class TagCollector(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def test_values_are_escaped_in_elements_and_attributes(tmp_path):
    markup_payload = '"><script>alert(1)</script>\u202e\ud800'
    template = tmp_path / "mine.html"
    template.write_text('{% extends "page.html" %}{% block content %}<p title="{{ x }}">{{ x }}</p>{% endblock %}')
    write_page(tmp_path / "out.html", template, title=markup_payload, x=markup_payload)
    tags = dict(TagCollector((tmp_path / "out.html").read_text(encoding="utf-8")).tags)
    assert "script" not in tags
    assert tags["p"] == {"title": '"><script>alert(1)</script>\\u202e\\ud800'}


def test_chart_labels_are_text_and_output_is_deterministic():
    def draw_chart():
        with create_figure() as figure:
            figure.subplots().set_title("$\\oops$ <b> 日本")
            return encode_figure(figure)

    image = draw_chart()
    assert image == draw_chart()
    assert "$\\oops$ <b> 日本" in ElementTree.fromstring(base64.b64decode(image.partition(",")[2])).itertext()
