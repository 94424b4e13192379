import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from sample_reports import Module, block, linear, report_of

from shapecheck.render import html
from shapecheck.report import Finding, Fit, Moment, NamedSizes, Report


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, *(name for name, _ in attrs)))

    def handle_data(self, data):
        self.text += data


def report_with_everywhere(text):
    finding = Finding(text, "error", text, text, text, text, 3, text, 1, 4, text, text, 1, text, 1)
    return report_of(
        block(text, Module(text, text, 5, 5), linear("fc")),
        model=text,
        settings={text: text},
        findings=(finding,),
        assumptions=(text,),
        uncounted_ops=(text,),
        fit=Fit(1, 0, 0, (text,)),
        named=NamedSizes({text: 1}, {"macs": text}, (text,)),
    )


@pytest.mark.parametrize("render", [html.render, html.fragment])
@pytest.mark.parametrize("text", ["</style><script>f()</script>", '" onclick="f();', "<!--&lt;层"])
def test_user_text_stays_text(render, text):
    hostile, harmless = (Page(render(report_with_everywhere(each))) for each in (text, "harmless"))
    assert hostile.elements == harmless.elements
    assert text in hostile.text


def test_the_page_loads_nothing_else():
    page = html.render(report_with_everywhere("层"))
    assert page.isascii()
    assert not re.search(r"\bsrc=|\bhref=.[^#]|url\(|@import", page)


def test_a_fragment_has_its_table_with_no_script():
    page = Page(html.fragment(report_of(block("encoder"))))
    tags = {element[0] for element in page.elements}
    assert "table" in tags and not tags & {"script", "button", "html", "body"}
    assert "encoder" in page.text


def test_a_fragments_styles_are_all_scoped():
    css = re.search(r"<style>(.*)</style>", html.fragment(Report("m", "eval")), re.DOTALL)[1]
    css = re.sub(r"/\*.*?\*/", "", css, flags=re.DOTALL)
    while "{" in css:
        css = re.sub(r"\{[^{}]*\}", "\0", css)
    assert {selector.split()[0] for selector in css.strip().split("\0")[:-1]} == {".shapecheck"}


def test_a_report_with_no_details_has_no_pictures():
    text = Page(html.render(replace(report_of(linear("fc")), details=None))).text
    assert "Layers" in text and "Data flow" not in text and "Memory over time" not in text


def test_the_page_does_not_grow_with_the_number_of_identical_blocks():
    few, many = (report_of(*(block(f"layers.{n}") for n in range(count))) for count in (4, 900))
    assert len(html.render(many)) < 1.02 * len(html.render(few))


def test_a_long_timeline_keeps_its_peak():
    report = report_of(linear("fc"))
    report.details.timeline = [Moment(2**20, "forward", None)] * 20_000
    report.details.timeline[12_345] = Moment(3 * 2**30, "forward", "spike")
    page = html.render(report)
    assert "peak 3.0 GiB" in page and page.count("<input") < 300


def test_nothing_is_told_by_a_tooltip_alone():
    page = Page(html.render(report_with_everywhere("text")))
    assert not any("title" in attributes for _, *attributes in page.elements)


def test_a_folded_row_gives_the_figure_of_one_block():
    text = Page(html.render(report_of(*(linear(f"fc{n}", 1000) for n in range(8))))).text
    assert "8.00K8,000 100%1.00K1,000 each" in text
