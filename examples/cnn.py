"""A correct image classifier.

shapecheck examples/cnn.py:Net --input 32,3,32,32
"""

import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.pool = nn.MaxPool2d(2)
        self.hidden = nn.Linear(16 * 5 * 5, 120)
        self.classifier = nn.Linear(120, 10)

    def forward(self, x):
        x = self.pool(F.relu(self.conv1(x)))
        x = self.pool(F.relu(self.conv2(x)))
        x = F.relu(self.hidden(x.flatten(1)))
        return self.classifier(x)
