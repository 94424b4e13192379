import re
import sys

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    """No test's result may depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def forked_dry_runs(request, monkeypatch):
    """Once any test has imported Lightning or transformers, each dry run would import torch anew.

    That serves to shorten those libraries' own loops, which only slow tests that name them run.
    """
    test = request.node
    may_need_it = test.get_closest_marker("slow") and re.search(
        "lightning|transformers", f"{test.path.read_text('utf-8')} {getattr(test, 'callspec', '')}"
    )
    if sys.platform == "linux" and not may_need_it:
        monkeypatch.setattr("shapecheck.dry_run.process._can_fork", lambda: True)


@pytest.fixture
def pytester(request, monkeypatch, tmp_path_factory):
    """pytester, which here unloads only the modules that tests wrote.

    Its own unloads all that a test imported, and parts of torch cannot be loaded twice.
    """

    def unload_written_modules(snapshot):
        written = str(tmp_path_factory.getbasetemp())
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(written):
                del sys.modules[name]

    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", unload_written_modules)
    return request.getfixturevalue("pytester")


MODELS = """\
import os

from torch import nn


class Net(nn.Module):
    def __init__(self, width=32, extra=()):
        super().__init__()
        print("built")
        self.body = nn.Sequential(nn.Linear(8, width), *extra, nn.Tanh(), nn.Linear(width, 4))

    def forward(self, x):
        os.write(1, b"called")
        return self.body(x)


class Broken(Net):
    def forward(self, x):
        raise ValueError("not today")


def squared_error(output, target):
    return (output - target).square().mean()
"""

PYPROJECT = """\
[tool.shapecheck.models.small]
model = "nets.py:Net"
input = ["2,8"]
max-params = "1K"

[tool.shapecheck.models.absent]
model = "absent.py:Net"

[tool.shapecheck.models.large]
model = "nets.py:Net(256)"
input = ["2,8"]
max-params = "1K"
"""


@pytest.fixture
def project(pytester):
    """A working directory with three configured models: one fine, one missing, one too large."""
    (pytester.path / "nets.py").write_text(MODELS)
    (pytester.path / "pyproject.toml").write_text(PYPROJECT)
    return pytester.path
