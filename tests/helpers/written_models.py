"""A model as the text of a file, which a test can check, edit and run for real."""

import linecache
import runpy
from textwrap import indent

import torch

import shapecheck
from shapecheck.fix import find_fixes
from shapecheck.report import Outcome
from shapecheck.report.fixes import edited

TEMPLATE = """\
import torch
import torch.nn.functional as F
from torch import nn
class Net(nn.Module):
    def __init__(self{}):
        super().__init__()
{}
    def forward(self, x):
{}
"""


def source(init, forward, parameters=""):
    parameters = parameters and f", {parameters}"
    return TEMPLATE.format(parameters, indent(init, " " * 8), indent(forward, " " * 8))


class WrittenModel:
    def __init__(self, path, text, x, loss=None, target=None):
        self.path, self.loss, self.target = path, loss, target
        generator = torch.Generator().manual_seed(0)
        self.x = torch.rand(x, generator=generator) if isinstance(x, tuple) else x
        self.write(text)

    @property
    def text(self):
        return self.path.read_text(encoding="utf-8")

    def write(self, text):
        self.path.write_text(text, encoding="utf-8")
        linecache.checkcache()

    def build(self):
        torch.manual_seed(0)
        return runpy.run_path(str(self.path))["Net"]()

    def analyze(self, live=False):
        options = {"loss": self.loss, "target": self.target} if self.loss else {}
        return shapecheck.analyze(self.build() if live else f"{self.path}:Net", self.x, **options)

    def run_for_real(self):
        """The model, after a forward and a backward, and its output."""
        model = self.build()
        output = model(self.x)
        (self.loss(output, self.target) if self.loss else output.sum()).backward()
        return model, output

    def apply(self, fix):
        assert {edit.file for edit in fix.edits} == {str(self.path)}
        self.write(edited(self.text, fix.edits))

    def find_fixes(self):
        return fixes_of(self.analyze, self.path.parent)


def fixes_of(analyze, folder):
    def check():
        try:
            return [Outcome(None, analyze())]
        except shapecheck.CannotCheckError as error:
            return [Outcome(None, error=str(error))]

    return find_fixes(check, [folder])
