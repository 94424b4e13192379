"""This model runs, but learns badly: softmax is applied twice.

shapecheck examples/softmax_before_cross_entropy.py -i 32,1,28,28 --loss CrossEntropyLoss
"""

import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(28 * 28, 128)
        self.classifier = nn.Linear(128, 10)

    def forward(self, x):
        x = F.relu(self.hidden(x.flatten(1)))
        return F.softmax(self.classifier(x), dim=1)
