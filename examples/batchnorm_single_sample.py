"""A training script that crashes at the end of its first epoch, on a last batch of one sample.

shapecheck run examples/batchnorm_single_sample.py --epochs 90
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=1)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
data = TensorDataset(torch.randn(64_001, 40), torch.randint(10, (64_001,)))
loader = DataLoader(data, batch_size=64, shuffle=True)
model = nn.Sequential(nn.Linear(40, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 10))
model.to(device)
optimizer = torch.optim.AdamW(model.parameters())

for epoch in range(args.epochs):
    for features, labels in loader:
        loss = nn.functional.cross_entropy(model(features.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
