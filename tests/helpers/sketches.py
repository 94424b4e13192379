"""Small models for the rules' tests, written as a `forward` function and its layers."""

from functools import cache

import torch
from torch import nn

import shapecheck
from shapecheck.trace import Input, Plan, follow


@cache
def _class_with(forward):
    return type("Sketch", (nn.Module,), {"forward": forward})


def sketch(forward, **layers):
    """A live module with `forward(self, …)` and these attributes."""
    model = _class_with(forward)()
    for name, layer in layers.items():
        setattr(model, name, layer)
    return model


def traced(forward, *shapes, **layers):
    """The trace of a sketch in eval mode, with inputs named x, y and z."""
    inputs = [Input(name, shape) for name, shape in zip("xyz", shapes, strict=False)]
    trace, _ = follow(Plan(sketch(forward, **layers), inputs, {}, mode="eval"))
    assert trace.failure is None, trace.failure
    return trace


def findings(model, *inputs, **options):
    return list(shapecheck.analyze(model, *inputs, **options).findings)


def problems(model, *inputs, **options):
    """The names of the rules that fail the check."""
    return [found.rule for found in findings(model, *inputs, **options) if found.severity != "note"]


def notes(model, *inputs, **options):
    found = findings(model, *inputs, **options)
    assert {finding.severity for finding in found} <= {"note"}
    return [finding.rule for finding in found]


def starved(model, *inputs):
    """The trainable parameters that a real step leaves with no gradient, or a zero one."""
    model.zero_grad()
    model(*inputs).square().sum().backward()
    trainable = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return {name for name, p in trainable if p.grad is None or not p.grad.any()}


def random_batch(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
