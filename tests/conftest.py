import pytest
import torch  # pytester unloads what a test imports, and torch cannot be loaded twice
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    """No test's result may depend on which tests ran before it."""
    torch.manual_seed(0)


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
