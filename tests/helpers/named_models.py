"""Small models whose shapes depend on their inputs' in the ways that real ones do."""

import torch
import torch.nn.functional as F
from torch import nn


class Written(nn.Module):
    """A model from its `forward(self, …)` and the parts that it uses."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class LeNet(nn.Module):
    def __init__(self, flatten=lambda x: x.flatten(1)):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.pool = nn.MaxPool2d(2)
        self.fc1 = nn.Linear(400, 10)
        self.flatten = flatten

    def forward(self, x):
        x = self.pool(F.relu(self.conv1(x)))
        x = self.pool(F.relu(self.conv2(x)))
        return self.fc1(self.flatten(x))


def strided_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 4, 7, stride=2, padding=3),
        nn.MaxPool2d(3, stride=2, ceil_mode=True),
        nn.Conv2d(4, 4, (3, 1), stride=(3, 1), dilation=2, groups=2),
        nn.ConvTranspose2d(4, 2, 3, stride=2, output_padding=1),
        nn.Upsample(scale_factor=1.5),
        nn.Conv2d(2, 2, 3, padding="same"),
    )


class UNet(nn.Module):
    def __init__(self, stem=1):
        super().__init__()
        self.stem = nn.Conv2d(3, 2, stem, stride=stem)
        self.down = nn.ModuleList(nn.Conv2d(2, 2, 3, padding=1) for _ in range(3))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2, 2, 2, stride=2) for _ in range(3))
        self.merge = nn.ModuleList(nn.Conv2d(4, 2, 3, padding=1) for _ in range(3))

    def forward(self, x):
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], dim=1))
        return x


class GPT(nn.Module):
    def __init__(self, positions=200):
        super().__init__()
        self.tokens = nn.Embedding(50, 16)
        self.positions = nn.Embedding(positions, 16)
        self.qkv = nn.Linear(16, 48)
        self.head = nn.Linear(16, 50)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.tokens(ids) + self.positions(torch.arange(length))
        q, k, v = self.qkv(x).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.transpose(-1, -2)).softmax(-1) @ v
        return self.head(x + mixed.transpose(1, 2).reshape(batch, length, 16))


class PatchTransformer(nn.Module):
    def __init__(self, positions=0):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 4, stride=4)
        self.cls = nn.Parameter(torch.randn(1, 1, 8))
        self.positions = nn.Parameter(torch.randn(1, positions or 1, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        return self.block(torch.cat([self.cls.expand(len(x), -1, -1), x], dim=1) + self.positions)


class WindowAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(8, 8)

    def forward(self, x):
        batch, length, width = x.shape
        windows = F.pad(x, (0, 0, 0, -length % 7)).reshape(-1, 7, width)
        mixed = F.scaled_dot_product_attention(windows, windows, self.value(windows))
        return mixed.reshape(batch, -1, width)[:, :length]


class Unrolled(nn.Module):
    """A decoder that attends to all its earlier states, so that each step costs more."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(8, 4)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        states = [x.new_zeros(len(x), 4)]
        for step in x.unbind(1):
            scores = torch.stack(states, dim=1) @ states[-1].unsqueeze(2)
            states.append(self.cell(step, states[-1] * scores.mean(1)))
        return self.head(torch.stack(states[1:], dim=1))


class Branching(nn.Module):
    def __init__(self, is_long):
        super().__init__()
        self.short = nn.Linear(8, 4)
        self.long = nn.Linear(8, 6)
        self.is_long = is_long

    def forward(self, x):
        return self.long(x[:, ::2]) if self.is_long(x) else self.short(x)
