"""Sound rearrangements stay sound at sizes so small that many axes are equally long."""

import random

import pytest
import torch
import torch.nn.functional as F
from sketches import problems, sketch
from torch import nn


def attention(b, t, h, d, _):
    def forward(self, x):
        q, k, v = self.qkv(x).view(b, t, 3, h, d).permute(2, 0, 3, 1, 4).flatten(1, 2)
        read = torch.bmm(torch.bmm(q, k.mT).softmax(-1), v).view(b, h, t, d)
        return x + self.out(read.transpose(1, 2).reshape(b, t, h * d))

    layers = {"qkv": nn.Linear(h * d, 3 * h * d), "out": nn.Linear(h * d, h * d)}
    return sketch(forward, **layers), (b, t, h * d)


def time_first_heads(b, t, h, d, _):
    def forward(self, x):
        q = self.q(x.transpose(0, 1)).reshape(t, -1, d).transpose(0, 1)
        read = F.scaled_dot_product_attention(q, q, q).transpose(0, 1).reshape(t, b, -1)
        return x + read.transpose(0, 1)

    return sketch(forward, q=nn.Linear(h * d, h * d)), (b, t, h * d)


def windows(b, rows, columns, side, c):
    def forward(self, x):
        maps = self.conv(x).permute(0, 2, 3, 1)
        cut = maps.reshape(b, rows, side, columns, side, c).transpose(2, 3).reshape(-1, side**2, c)
        cut = self.mix(F.scaled_dot_product_attention(cut, cut, cut))
        return maps + cut.view(b, rows, columns, side, side, c).transpose(2, 3).reshape(maps.shape)

    layers = {"conv": nn.Conv2d(3, c, 1), "mix": nn.Linear(c, c)}
    return sketch(forward, **layers), (b, 3, rows * side, columns * side)


def folded_patches(b, rows, columns, side, c):
    def forward(self, x):
        cut = self.conv(x).reshape(b * c * rows, side, columns, side).transpose(1, 2)
        cut = cut.reshape(b, c, rows * columns, -1).transpose(1, 3).reshape(-1, rows * columns, c)
        return self.mix(F.scaled_dot_product_attention(cut, cut, cut)).view(b, -1, c)

    layers = {"conv": nn.Conv2d(3, c, 1), "mix": nn.Linear(c, c)}
    return sketch(forward, **layers), (b, 3, rows * side, columns * side)


def pixel_shuffle(b, h, w, r, c):
    def forward(self, x):
        spread = self.a(x).view(b, c, r, r, h, w).permute(0, 1, 4, 2, 5, 3)
        return self.b(spread.reshape(b, c, h * r, w * r))

    return sketch(forward, a=nn.Conv2d(3, c * r * r, 1), b=nn.Conv2d(c, 2, 1)), (b, 3, h, w)


def patches(b, rows, columns, side, c):
    def forward(self, x):
        cut = x.view(b, c, rows, side, columns, side).permute(0, 2, 4, 3, 5, 1)
        tokens = self.mix(cut.reshape(b, rows * columns, -1)).view(cut.shape)
        return x + tokens.permute(0, 5, 1, 3, 2, 4).reshape(x.shape)

    width = c * side * side
    return sketch(forward, mix=nn.Linear(width, width)), (b, c, rows * side, columns * side)


def groups(b, h, w, g, c):
    def forward(self, x):
        maps = self.a(x).view(b, g, c, h, w).transpose(1, 2).reshape(b, -1, h, w)
        maps = F.normalize(maps.view(b, g, -1), dim=2).view(-1, c, h, w)
        return self.b(maps).view(b, -1, h, w)

    return sketch(forward, a=nn.Conv2d(3, g * c, 1), b=nn.Conv2d(c, c, 1)), (b, 3, h, w)


def frames(b, t, h, w, c):
    def forward(self, x):
        maps = self.conv(x.view(-1, 3, h, w)).view(b, t, c, h * w)
        steps = self.rnn(maps.permute(0, 3, 1, 2).reshape(-1, t, c))[0]
        return steps.reshape(b, h, w, t, c)

    layers = {"conv": nn.Conv2d(3, c, 1), "rnn": nn.GRU(c, c, batch_first=True)}
    return sketch(forward, **layers), (b, t, 3, h, w)


def boxes(b, h, w, anchors, c):
    def forward(self, x):
        rows = self.conv(x).permute(0, 2, 3, 1).reshape(b, -1, c)
        return rows[..., :1].sigmoid(), rows.softmax(-1)

    return sketch(forward, conv=nn.Conv2d(3, anchors * c, 1)), (b, 3, h, w)


@pytest.mark.parametrize(
    "build",
    [
        attention,
        time_first_heads,
        windows,
        folded_patches,
        pixel_shuffle,
        patches,
        groups,
        frames,
        boxes,
    ],
)
@pytest.mark.parametrize("runs", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_no_coincidence_of_sizes_makes_a_warning(build, runs):
    draws = random.Random(runs)
    for _ in range(runs):
        sizes = draws.choices([2, 2, 3, 4, 4, 8], k=5)
        assert problems(*build(*sizes), mode="eval") == [], sizes
