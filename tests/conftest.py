import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    """No test's result may depend on which tests ran before it."""
    torch.manual_seed(0)
