"""A training script that checks its model before the first step.

python examples/train.py
"""

import torch
from cnn import Net
from torch import nn

import shapecheck

model = Net()
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
images, labels = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))

# Raises, with the line and the fix, if the model, the loss or the optimizer is wrong.
print(shapecheck.check(model, images, loss=criterion, target=labels, optimizer=optimizer))

for step in range(3):
    optimizer.zero_grad()
    loss = criterion(model(images), labels)
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
