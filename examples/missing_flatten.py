"""A feature map goes straight into a linear layer.

shapecheck examples/missing_flatten.py:Net -i 32,3,32,32
"""

from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.pool = nn.MaxPool2d(2)
        self.classifier = nn.Linear(16 * 5 * 5, 10)

    def forward(self, x):
        x = self.pool(self.conv1(x).relu())
        x = self.pool(self.conv2(x).relu())
        return self.classifier(x)
