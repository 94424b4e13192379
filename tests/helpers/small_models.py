"""A way to write a model in one line."""

from torch import nn

import shapecheck


class Runs(nn.Module):
    """Calls `function(self, *inputs)`, and holds the given layers and tensors as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs, **named):
        return self.function(self, *inputs, **named)


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


def runs(model, *inputs, **options):
    """The report of a model that must get to the end."""
    report = shapecheck.analyze(model, *inputs, **options)
    assert report.complete, report.findings
    assert not errors(report), report.findings
    return report


def shapes(report):
    return [spec.shape for spec in report.outputs]
