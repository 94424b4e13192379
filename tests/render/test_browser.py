"""The page as headless Chromium lays it out."""

import json
import os
import re
import shutil
import subprocess
from html import escape, unescape
from pathlib import Path

import pytest
import torch
from sample_reports import block, linear, report_of
from torch import fx, nn

import shapecheck
from shapecheck.render import html

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HELPERS = Path(__file__).with_name("browser.js").read_text()
EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]


@pytest.fixture
def ask(tmp_path):
    def ask(report, function, widths=(1400,)):
        """What a JavaScript function of the report's document gives, at each width."""
        page = escape(html.render(report))
        frames = "".join(f'<iframe width={w} height=800 srcdoc="{page}"></iframe>' for w in widths)
        answers = f'all(document, "iframe").map((frame) => ({function})(frame.contentDocument))'
        script = f"{HELPERS}\nonload = () => document.title = JSON.stringify({answers});"
        file = tmp_path / "frames.html"
        file.write_text(f"<title></title>{frames}<script>{script}</script>", encoding="utf-8")
        flags = [
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-sync",
        ]
        flags += ["--disable-background-networking", "--disable-component-update"]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            flags.append("--no-sandbox")
        command = [CHROMIUM, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
        dom = subprocess.run([*command, file.as_uri()], capture_output=True, check=True, timeout=90)
        return json.loads(unescape(re.search(r"<title>(.*?)</title>", dom.stdout.decode())[1]))

    return ask


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 8), nn.Linear(8, 8), nn.Bilinear(8, 8, 8)

    def forward(self, x):
        first = self.a(x)
        second = self.b(first)
        return first, second, self.c(second, first)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.out = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(16, 2)

    def forward(self, skips, mask):
        x = self.norm(self.up(skips[2]) + skips[1]) * mask
        return self.out(torch.cat([x, skips[0]], 1)), x


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Encoder(), Decoder()
        self.left, self.right = nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, x, mask):
        skips = self.encoder(x)
        scores, hidden = self.decoder(skips, mask.sigmoid())
        return scores, self.left(hidden) - self.right(skips[1])


def fx_edges(model):
    def name(node):
        if node.op in ("call_function", "call_method"):
            modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            return ".".join([*modules[-1:], getattr(node.target, "__name__", node.target)])
        return node.target

    nodes = fx.symbolic_trace(model).graph.nodes
    return sorted([name(source), name(node)] for node in nodes for source in node.all_input_nodes)


def test_the_drawn_edges_are_those_that_torch_fx_finds(ask):
    report = shapecheck.analyze(Skips(), (2, 4), (2, 8))
    for drawn in ask(report, "edges", widths=(390, 1400)):
        assert sorted(drawn) == fx_edges(Skips())


def test_every_column_and_label_is_in_view_from_a_phone_to_a_wide_screen(ask):
    report = shapecheck.analyze(f"{EXAMPLES}/transformer.py", "B,T", gpu="h100")
    function = """(page) => {
        const before = flaws(page);
        page.querySelector("input.exact").click();
        all(page, "tbody button[aria-expanded=false]").forEach((button) => button.click());
        return [...before, ...flaws(page), all(page, "th").length];
    }"""
    widths = (340, 390, 768, 900, 1024, 1280, 1440, 1920)
    assert ask(report, function, widths) == [[8]] * len(widths)


def test_rows_close_and_sort_and_modules_open(ask):
    repeats = (linear(f"fc{n}", 1000) for n in range(10))
    report = report_of(block("small"), linear("large", 9000), *repeats)
    function = """(page) => {
        const seen = [rowNames(page)];
        visibleRows(page)[1].lastChild.click();
        seen.push(rowNames(page));
        all(page, "thead button")[1].click();
        seen.push(rowNames(page));
        page.querySelector("input.by-one").click();
        const box = page.querySelector("details.box");
        const height = box.offsetHeight;
        box.querySelector("summary").click();
        return [...seen, rowNames(page), box.offsetHeight > 4 * height];
    }"""
    [[first, closed, by_sum, by_one, opens]] = ask(report, function)
    assert first == ["Net", "small", "up", "act", "down", "large", "fc0…9"]
    assert closed == ["Net", "small", "large", "fc0…9"]
    assert by_sum == ["Net", "fc0…9", "large", "small"]
    assert by_one == ["Net", "large", "fc0…9", "small"]
    assert opens


def test_links_dtypes_and_the_chart_need_no_mouse(ask):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(), nn.Linear(5, 2)))
    function = """(page) => {
        const node = page.querySelector(page.querySelector(".finding a").getAttribute("href"));
        const bar = page.querySelector(".chart input");
        bar.click();
        const wires = node.closest(".scene").querySelector(".wires");
        wires.lastChild.dispatchEvent(new Event("focusin", { bubbles: true }));
        return {
            node: node.checkVisibility() && path(node.closest(".slot")),
            back: page.querySelector(node.firstChild.getAttribute("href")).className,
            readout: getComputedStyle(bar.parentElement, "::after").content,
            focusable: [bar, wires.lastChild].map((element) => element.tabIndex),
            traced: all(page, ".traced").length,
        };
    }"""
    [seen] = ask(shapecheck.analyze(model, (2, 4)), function)
    assert re.fullmatch(r'"[\d.]+ \w+ · forward.*"', seen.pop("readout"))
    assert seen == {"node": "1.1", "back": "finding error", "focusable": [0, 0], "traced": 2}
