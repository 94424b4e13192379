"""A classifier that was sized for 32 × 32 images is given 28 × 28 ones.

shapecheck examples/wrong_in_features.py:Net -i 32,1,28,28
"""

from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.pool = nn.MaxPool2d(2)
        self.classifier = nn.Linear(16 * 5 * 5, 10)

    def forward(self, x):
        x = self.pool(self.conv1(x).relu())
        x = self.pool(self.conv2(x).relu())
        return self.classifier(x.flatten(1))
