"""Small models with a mistake that trains without complaint, and sound ones that look like them.

A case is its inputs, the body of `__init__` and the body of `forward`. `«wrong¦right»` marks what
differs between a mistake and its correction. The cases and their rules are model-labelled.
"""

# ruff: noqa: E501

import re
from textwrap import dedent, indent
from typing import NamedTuple

HEAD = """\
import copy
import math

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
"""


class Case(NamedTuple):
    inputs: str  # such as "x=4,6,8 mask=4,6:bool"
    init: str
    forward: str

    @property
    def specs(self):
        return dict(given.split("=") for given in self.inputs.split())

    def source(self, wrong):
        init, forward = (indent(dedent(body).strip(), " " * 8) for body in self[1:])
        text = f"{HEAD}{init}\n\n    def forward(self, {', '.join(self.specs)}):\n{forward}\n"
        return re.sub("«(.*?)¦(.*?)»", r"\1" if wrong else r"\2", text, flags=re.DOTALL)


def lines(*statements):
    return "\n".join(statements)


def attention(*statements, inputs="x=3,10,24", init=""):
    """Four heads, from `scores` to `weights`."""
    embeds = "x = self.embed(ids)" if "ids=" in inputs else ""
    return Case(
        inputs,
        lines(
            "self.qkv = nn.Linear(24, 72)",
            "self.embed = nn.Embedding(9, 24)" if embeds else "",
            init,
        ),
        lines(
            embeds,
            "b, t, c = x.shape",
            "q, k, v = self.qkv(x).view(b, t, 3, 4, 6).permute(2, 0, 3, 1, 4)",
            "scores = q @ k.mT / math.sqrt(6)",
            *statements,
            "return (weights @ v).transpose(1, 2).reshape(b, t, c)",
        ),
    )


IDS, MASKED = "ids=3,10:int64", "x=3,10,24 mask=3,10:bool"
SOFTMAX = "weights = scores.softmax(-1)"
ENCODER = "self.layer = nn.TransformerEncoderLayer(24, 4, 32, 0.0, batch_first=True)"
MHA = "self.attend = nn.MultiheadAttention(24, 4, batch_first=True)"

SCRAMBLED_RESHAPE = {
    "heads split": Case("x=3,10,24", "self.q, self.k = nn.Linear(24, 24), nn.Linear(24, 24)", """
        b, t, _ = x.shape
        q = self.q(x).«view(b, 4, t, 6)¦view(b, t, 4, 6).transpose(1, 2)»
        k = self.k(x).view(b, t, 4, 6).transpose(1, 2)
        return (q @ k.mT).softmax(-1)"""),
    "heads split and merged": Case("x=3,16,32", "self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)", """
        b, t, c = x.shape
        q, k, v = (p.«reshape(b * 4, -1, c // 4)¦reshape(b, t, 4, -1).transpose(1, 2).flatten(0, 1)» for p in self.qkv(x).chunk(3, -1))
        read = torch.bmm(torch.bmm(q, k.mT).softmax(2), v)
        return self.out(read«¦.view(b, 4, t, -1).transpose(1, 2)».reshape(b, -1, c))"""),
    "fused heads merged": Case("x=2,8,32", "self.out = nn.Linear(32, 32)", """
        h = x.unflatten(2, (4, 8)).transpose(1, 2)
        y = F.scaled_dot_product_attention(h, h, h)
        return self.out(y«¦.transpose(1, 2)».reshape(x.shape))"""),
    "series for a convolution": Case("x=5,30,7", "self.conv = nn.Conv1d(7, 8, 3)", """
        return self.conv(x.«view(5, 7, 30)¦transpose(1, 2)»)"""),
    "image with channels last": Case("x=2,12,16,3", "self.conv = nn.Conv2d(3, 8, 3)", """
        return self.conv(x.«reshape(-1, 3, 12, 16)¦permute(0, 3, 1, 2)»)"""),
    "convolution into a GRU": Case("x=4,2,34", "self.conv, self.rnn = nn.Conv1d(2, 16, 3), nn.GRU(16, 8, batch_first=True)", """
        h = self.conv(x).relu()
        return self.rnn(h.«view(h.size(0), h.size(2), h.size(1))¦transpose(1, 2)»)[0][:, -1]"""),
    "spectrogram into a GRU": Case("x=2,1,6,20", "self.conv, self.rnn = nn.Conv2d(1, 4, 3, padding=1), nn.GRU(24, 8, batch_first=True)", """
        h = self.conv(x)
        b, c, f, t = h.shape
        return self.rnn(h«¦.permute(0, 3, 1, 2)».reshape(b, t, c * f))[0]"""),
    "tokens into a map": Case("x=2,16,8", "self.mix, self.conv = nn.Linear(8, 32), nn.Conv2d(32, 3, 3)", """
        return self.conv(self.mix(x)«¦.transpose(1, 2)».reshape(2, 32, 4, 4))"""),
    "height and width": Case("x=2,3,6,10", "self.a, self.b = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3)", """
        n, _, h, w = x.shape
        return self.b(self.a(x).flatten(2).tanh().view(n, 8, «w, h¦h, w»))"""),
    "boxes": Case("x=2,3,10,10", "self.conv = nn.Conv2d(3, 24, 3)", """
        return self.conv(x)«¦.permute(0, 2, 3, 1)».reshape(2, -1, 4)"""),
    "anchors": Case("x=2,3,9,9", "self.conv = nn.Conv2d(3, 18, 3)", """
        boxes = self.conv(x)«¦.permute(0, 2, 3, 1)».reshape(2, 7, 7, 3, 6)
        return boxes[..., :4].sigmoid(), boxes[..., 4:]"""),
    "pixels into a loss": Case("x=2,3,8,8 y=2,8,8:int64", "self.conv = nn.Conv2d(3, 5, 1)", """
        return F.cross_entropy(self.conv(x)«¦.permute(0, 2, 3, 1)».reshape(-1, 5), y.view(-1))"""),
    "classes first": Case("x=2,9,8 y=2,9:int64", "self.head = nn.Linear(8, 5)", """
        return F.cross_entropy(self.head(x).«view(2, 5, 9)¦transpose(1, 2)», y)"""),
    "patches": Case("x=2,3,16,16", "self.embed = nn.Linear(48, 8)", """
        return self.embed(x«¦.view(2, 3, 4, 4, 4, 4).permute(0, 2, 4, 1, 3, 5)».reshape(2, -1, 48))"""),
    "unfolded patches": Case("x=2,3,16,16", "self.embed = nn.Linear(48, 8)", """
        patches = x.unfold(2, 4, 4).unfold(3, 4, 4)
        return self.embed(patches«¦.permute(0, 2, 3, 1, 4, 5)».reshape(2, 16, -1))"""),
    "F.unfold": Case("x=2,3,16,16", "self.embed = nn.Linear(48, 8)", """
        return self.embed(F.unfold(x, 4, stride=4).«view(2, -1, 48)¦transpose(1, 2)»)"""),
    "pixel shuffle": Case("x=2,3,8,8", "self.a, self.b = nn.Conv2d(3, 16, 1), nn.Conv2d(4, 3, 3)", """
        return self.b(self.a(x)«¦.view(2, 4, 2, 2, 8, 8).permute(0, 1, 4, 2, 5, 3)».reshape(2, 4, 16, 16))"""),
    "space to depth": Case("x=2,3,16,16", "self.a, self.b = nn.Conv2d(3, 4, 1), nn.Conv2d(16, 3, 3)", """
        return self.b(self.a(x)«¦.view(2, 4, 8, 2, 8, 2).permute(0, 1, 3, 5, 2, 4)».reshape(2, 16, 8, 8))"""),
    "windows put back": Case("x=2,8,8,6", "self.mix = nn.Linear(6, 6)", """
        windows = x.view(2, 2, 4, 2, 4, 6).transpose(2, 3).reshape(-1, 16, 6)
        y = self.mix(F.scaled_dot_product_attention(windows, windows, windows))
        return x + y«¦.view(2, 2, 2, 4, 4, 6).transpose(2, 3)».reshape(2, 8, 8, 6)"""),
    "windows cut": Case("x=2,8,8,6", "self.mix = nn.Linear(6, 6)", """
        windows = x.view(2, 2, 4, 2, 4, 6)«¦.transpose(2, 3)».reshape(-1, 16, 6)
        y = self.mix(F.scaled_dot_product_attention(windows, windows, windows))
        return x + y.view(2, 2, 2, 4, 4, 6).transpose(2, 3).reshape(2, 8, 8, 6)"""),
    "added to the map that it came from": Case("x=2,3,2,2", "self.conv, self.mix = nn.Conv2d(3, 8, 1), nn.Linear(8, 8)", """
        maps = self.conv(x)
        return maps + self.mix(maps.flatten(2).mT)«¦.mT».reshape(maps.shape)"""),
    "nodes and steps": Case("x=2,12,5,3", "self.rnn = nn.GRU(3, 4, batch_first=True)", """
        b, t, n, f = x.shape
        return self.rnn(x«¦.transpose(1, 2)».reshape(b * n, t, f))[1][0].view(b, n, 4)"""),
    "forecast": Case("x=2,7,20", "self.ahead = nn.Linear(20, 12)", """
        return self.ahead(x).«view(2, 12, 7)¦transpose(1, 2)»"""),
    "norm over channels": Case("x=2,3,5,6", "self.conv, self.norm = nn.Conv2d(3, 8, 1), nn.LayerNorm(8)", """
        return self.norm(self.conv(x).«view(2, 5, 6, 8)¦permute(0, 2, 3, 1)»)"""),
    "batch norm over tokens": Case("x=2,10,4", "self.mix, self.norm = nn.Linear(4, 6), nn.BatchNorm1d(6)", """
        return self.norm(self.mix(x).«view(2, 6, 10)¦transpose(1, 2)»).«view(2, 10, 6)¦transpose(1, 2)»"""),
    "pooled tokens": Case("x=2,10,4", "self.mix = nn.Linear(4, 6)", """
        return self.mix(x).«view(2, 6, 10)¦transpose(1, 2)».mean(2)"""),
    "as many heads as tokens": Case("x=2,8,32", "self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)", """
        q, k, v = self.qkv(x).view(2, 8, 3, 8, 4).permute(2, 0, 3, 1, 4)
        return self.out(((q @ k.mT).softmax(-1) @ v)«¦.transpose(1, 2)».reshape(2, 8, 32))"""),
    "as many channels as pixels": Case("x=2,3,4,4", "self.conv, self.mix = nn.Conv2d(3, 16, 1), nn.Linear(16, 2)", """
        n, c, h, w = (maps := self.conv(x)).shape
        return self.mix(maps«¦.permute(0, 2, 3, 1)».reshape(n, h * w, c))"""),
    "as many features as tokens": Case("x=2,3,4,4", "self.mix, self.conv = nn.Linear(3, 16), nn.Conv2d(16, 2, 1)", """
        return self.conv(self.mix(x.flatten(2).mT)«¦.mT».reshape(2, 16, 4, 4))"""),
}  # fmt: skip

SOFTMAX_WRONG_AXIS = {
    "queries": attention("weights = scores.softmax(«-2¦-1»)"),
    "heads": attention("weights = F.dropout(F.softmax(scores, dim=«1¦-1»), 0.0)"),
    "no dim": attention("weights = self.softmax(scores)", init="self.softmax = nn.Softmax(«1¦-1»)"),
    "masked afterwards": attention("weights = scores.softmax(«2¦3») * torch.ones(4, 1, 1)"),
    "cross attention": Case("x=3,5,8 memory=3,9,8", "self.q = nn.Linear(8, 8)", """
        return torch.bmm(self.q(x), memory.mT).softmax(«1¦2»).bmm(memory)"""),
    "feature map": Case("x=2,8,4,5", "self.q, self.k = nn.Conv2d(8, 2, 1), nn.Conv2d(8, 2, 1)", """
        energy = self.q(x).flatten(2).mT @ self.k(x).flatten(2)
        return (x.flatten(2) @ energy.softmax(«1¦-1»).permute(0, 2, 1)).view_as(x)"""),
    "heads folded afterwards": Case("x=3,10,24", "self.qkv = nn.Linear(24, 72)", """
        q, k, v = self.qkv(x).view(3, 10, 3, 4, 6).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT).softmax(«2¦3»)
        return torch.bmm(weights.view(12, 10, 10), v.reshape(12, 10, 6)).view(3, 4, 10, 6)"""),
    "additive": Case("x=3,5,8 y=3,7,8", "self.score = nn.Linear(8, 1)", """
        scores = self.score((x[:, :, None] + y[:, None]).tanh()).squeeze(-1)
        return scores.softmax(«1¦2») @ y"""),
    "pooling": Case("x=3,8,20", "self.score = nn.Conv1d(8, 8, 1)", """
        return (x * self.score(x).softmax(«1¦2»)).sum(2)"""),
    "experts": Case("x=3,10,8", "self.gate, self.experts = nn.Linear(8, 4), nn.Linear(8, 32)", """
        share = self.gate(x).softmax(«1¦-1»)
        return (share.unsqueeze(-1) * self.experts(x).view(3, 10, 4, 8)).sum(2)"""),
    "branches": Case("x=3,8,5,5", "self.a, self.b, self.pick = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1), nn.Linear(8, 16)", """
        both = torch.stack([self.a(x), self.b(x)], 1)
        share = self.pick(both.sum(1).mean((2, 3))).view(3, 2, 8, 1, 1).softmax(«2¦1»)
        return (both * share).sum(1)"""),
    "with a causal mask": attention("weights = scores.masked_fill(torch.ones(t, t).triu(1) > 0, -1e9).softmax(«2¦3»)"),
    "pooling heads": Case("x=3,10,8", "self.score = nn.Linear(8, 4)", """
        return torch.einsum("bth,bthd->bhd", self.score(x).softmax(«-1¦1»), x.view(3, 10, 4, 2))"""),
    "channels": Case("x=2,8,20", "self.q = nn.Conv1d(8, 8, 1)", """
        return (self.q(x) @ self.q(x).mT).softmax(«1¦2») @ x"""),
    "likelihood by hand": Case("x=3,10,8 y=3,10:int64", "self.head = nn.Linear(8, 5)", """
        return -self.head(x).log_softmax(«1¦2»).gather(2, y[..., None]).mean()"""),
}  # fmt: skip

INEFFECTIVE_MASK = {
    "zero": attention("scores = scores.masked_fill(~mask[:, None, None], «0¦-1e9»)", SOFTMAX, inputs=MASKED),
    "tiny, in place": attention("scores.masked_fill_(mask[:, None, None] == 0, «1e-9¦-1e9»)", SOFTMAX, inputs="x=3,10,24 mask=3,10:int64"),
    "positive": attention("scores = scores.masked_fill(torch.ones(t, t).tril() == 0, «1e9¦-1e9»)", SOFTMAX),
    "where": attention("scores = torch.where(mask[:, None, None], scores, «torch.zeros_like(scores)¦-1e9»)", SOFTMAX, inputs=MASKED),
    "assigned": attention("scores[~mask[:, None, None].expand_as(scores)] = «0¦-1e9»", SOFTMAX, inputs=MASKED),
    "multiplied": attention("keep = (ids != 0).float()[:, None, None]", "scores = scores «* keep¦+ (1 - keep) * -1e9»", SOFTMAX, inputs=IDS),
    "multiplied by a triangle": attention("scores = scores«* self.keep¦.masked_fill(self.keep == 0, -1e9)»", SOFTMAX, init="self.register_buffer('keep', torch.ones(10, 10).tril())"),
    "multiplied by an input": attention("scores = scores «* mask[:, None, None]¦+ (mask[:, None, None] - 1) * 1e9»", SOFTMAX, inputs="x=3,10,24 mask=3,10:int64"),
    "added": attention("scores = scores + «mask[:, None, None]¦mask[:, None, None].float().log()»", SOFTMAX, inputs=MASKED),
    "float for a layer": Case("x=3,10,24", ENCODER, "return self.layer(x, src_mask=torch.ones(10, 10).triu(1)«¦.bool()»)"),
    "float padding": Case(IDS, lines(ENCODER, "self.embed = nn.Embedding(9, 24)"), "return self.layer(self.embed(ids), src_key_padding_mask=(ids == 0)«.float()¦»)"),
    "float for the kernel": Case("x=3,2,10,8", "", "return F.scaled_dot_product_attention(x, x, x, torch.ones(10, 10).tril()«¦.bool()»)"),
    "after softmax": attention("future = torch.ones(t, t).triu(1).bool()", "weights = «scores.softmax(-1).masked_fill(future, 0)¦scores.masked_fill(future, -1e9).softmax(-1)»"),
    "infinity after softmax": attention("weights = «scores.softmax(-1).masked_fill(~mask[:, None, None], -1e9)¦scores.masked_fill(~mask[:, None, None], -1e9).softmax(-1)»", inputs=MASKED),
    "queries": attention("scores = scores.masked_fill((ids != 0).unsqueeze(1).unsqueeze(«3¦2») == 0, -1e4)", SOFTMAX, inputs=IDS),
    "queries, repeated": Case("x=3,10,8 mask=3,10:bool", "", "return (x @ x.mT).masked_fill(~mask.unsqueeze(«2).repeat(1, 1, 10¦1).repeat(1, 10, 1»), -1e9).softmax(2) @ x"),
    "queries, added": attention("scores = scores + (1.0 - mask[:, None, «:, None¦None, :»]) * -1e4", SOFTMAX, inputs="x=3,10,24 mask=3,10:float32"),
    "samples on the heads": attention("scores = scores.masked_fill(~mask[:, None«¦, None»], -1e9)", SOFTMAX, inputs="x=4,10,24 mask=4,10:bool"),
    "tokens hidden": attention("scores = scores.masked_fill((ids «!=¦==» 0)[:, None, None], -1e9)", SOFTMAX, inputs=IDS),
    "tokens hidden from a layer": Case(IDS, lines(ENCODER, "self.embed = nn.Embedding(9, 24, padding_idx=0)"), "return self.layer(self.embed(ids), src_key_padding_mask=ids.«ne¦eq»(0))"),
    "tokens hidden by a sum": attention("scores = scores + (ids «>¦==» 0)[:, None, None].float() * -1e9", SOFTMAX, inputs=IDS),
    "lengths": Case("x=3,10,24 lengths=3:int64", MHA, "return self.attend(x, x, x, key_padding_mask=torch.arange(10)[None] «<¦>=» lengths[:, None] + 0)[0]".replace(" + 0", "")),
    "both ways": Case(MASKED, ENCODER, "return (self.layer(x, src_key_padding_mask=«¦~»mask) * mask[..., None]).sum(1)"),
    "past hidden": attention("scores = scores.masked_fill(torch.ones(t, t).tril() == «1¦0», -1e9)", SOFTMAX),
    "past hidden from a layer": Case("x=3,10,24", MHA, "return self.attend(x, x, x, attn_mask=«¦~»torch.ones(10, 10, dtype=torch.bool).tril())[0]"),
    "branches swapped": attention("scores = torch.where(torch.ones(t, t).tril().bool(), «-1e9, scores¦scores, -1e9»)", SOFTMAX),
    "transposed": Case("x=3,10,24", ENCODER, "return self.layer(x, nn.Transformer.generate_square_subsequent_mask(10)«.T¦»)"),
    "wrong triangle with padding": attention("keep = (ids != 0)[:, None, None] & torch.ones(t, t).«triu¦tril»().bool()", "scores = scores.masked_fill(keep == 0, -1e4)", SOFTMAX, inputs=IDS),
    "joined masks inverted": attention("keep = mask[:, None, None] & torch.ones(t, t).tril().bool()", "scores = scores.masked_fill(«¦~»keep, -1e4)", SOFTMAX, inputs=MASKED),
    "one ahead": attention("scores = scores.masked_fill(torch.ones(t, t).tril(«1¦0») == 0, -math.inf)", SOFTMAX),
    "diagonal hidden": attention("scores = scores + torch.full((t, t), -1e9).triu(«¦1»)", SOFTMAX),
    "never used": Case(IDS, lines(ENCODER, "self.embed = nn.Embedding(9, 24)"), lines("padding = ids == 0", "return self.layer(self.embed(ids)«¦, src_key_padding_mask=padding»)")),
    "input never used": Case(MASKED, MHA, "return self.attend(x, x, x«¦, key_padding_mask=~mask»)[0]"),
    "pooling": Case("x=3,10,8 mask=3,10:bool", "self.score = nn.Linear(8, 1)", """
        scores = self.score(x).squeeze(-1).masked_fill(~mask, «-1e-8¦-1e9»)
        return (scores.softmax(1).unsqueeze(-1) * x).sum(1)"""),
    "actions": Case("x=3,8 legal=3,5:bool", "self.head = nn.Linear(8, 5)", "return F.log_softmax(self.head(x)« * legal¦.masked_fill(~legal, -1e9)», -1)"),
    "triangle of scores": attention("weights = «scores.tril()¦scores.masked_fill(torch.ones(t, t).tril() == 0, -1e9)».softmax(-1)"),
    "sign": attention("scores = scores «-¦+» (1 - mask[:, None, None].float()) * -1e9", SOFTMAX, inputs="x=3,10,24 mask=3,10:int64"),
}  # fmt: skip


def recurrent(layer, features, *statements):
    init = f"self.rnn, self.head = nn.{layer}, nn.Linear({features}, 2)"
    return Case("x=3,10,4", init, lines(*statements))


BOTH_WAYS = "LSTM(4, 6, 2, batch_first=True, bidirectional=True)"
RUN = "out, (h, c) = self.rnn(x)"

WRONG_RNN_STATE = {
    "last step, time first": recurrent("GRU(4, 6, bidirectional=True)", 12, "out, h = self.rnn(x.transpose(0, 1))", "return self.head(«out[-1]¦torch.cat([h[0], h[1]], 1)»)"),
    "last step after dropout": recurrent(BOTH_WAYS, 12, RUN, "return self.head(F.dropout(out, 0.1, self.training)«[:, -1, :]¦.mean(1)»)"),
    "last step after the head": recurrent(BOTH_WAYS, 12, RUN, "return self.head(out)«[:, -1]¦.mean(1)»"),
    "halves swapped": recurrent(BOTH_WAYS, 12, RUN, "return self.head(torch.cat([out[:, «0¦-1», :6], out[:, «-1¦0», 6:]], 1))"),
    "directions summed": recurrent(BOTH_WAYS, 6, RUN, "return self.head(«(out[..., :6] + out[..., 6:])[:, -1]¦out[:, -1, :6] + out[:, 0, 6:]»)"),
    "first step": recurrent("LSTM(4, 6, batch_first=True)", 6, RUN, "return self.head(out[:, «0¦-1»])"),
    "first layer": recurrent("LSTM(4, 6, 3, batch_first=True)", 6, RUN, "return self.head(h[«0¦-1»])"),
    "one direction": recurrent(BOTH_WAYS, 6, RUN, "return self.head(h[-1]«¦ + h[-2]»)"),
    "first layer, both ways": recurrent(BOTH_WAYS, 12, RUN, "return self.head(torch.cat((h[«0¦-2»], h[«1¦-1»]), 1))"),
    "directions first": recurrent(BOTH_WAYS, 12, RUN, "top = h.view(2, 2, 3, 6)[«:, -1¦-1»]", "return self.head(torch.cat(tuple(top), 1))"),
    "packed": recurrent("GRU(4, 6, batch_first=True)", 6, "out, h = self.rnn(nn.utils.rnn.pack_padded_sequence(x, [7, 10, 4], True, False))", "return self.head(«nn.utils.rnn.pad_packed_sequence(out, True)[0][:, -1]¦h[-1]»)"),
    "packed, first layer": recurrent("GRU(4, 6, 2, batch_first=True)", 6, "out, h = self.rnn(nn.utils.rnn.pack_padded_sequence(x, [7, 10, 4], True, False))", "return self.head(h[«0¦1»])"),
    "swapped": Case("x=3,10,4", "self.a, self.b = nn.LSTM(4, 6, batch_first=True), nn.LSTM(4, 6, batch_first=True)", lines("_, (h, c) = self.a(x)", "return self.b(x, («c, h¦h, c»))[0]")),
    "cell restarted": recurrent("GRUCell(4, 6)", 6, "h, outs = None, []", "for step in x.unbind(1):", "    h = self.rnn(step«¦, h»)", "    outs.append(h)", "return self.head(torch.stack(outs, 1))"),
    "decoder restarted": Case("x=3,10,4", "self.a, self.b = nn.GRU(4, 6, batch_first=True), nn.GRU(4, 6, batch_first=True)", """
        state, outs = self.a(x)[1], []
        for t in range(5):
            out, «_¦state» = self.b(x[:, t : t + 1], state)
            outs.append(out)
        return torch.cat(outs, 1)"""),
    "cell state not carried": recurrent("LSTMCell(4, 6)", 6, "h = c = x.new_zeros(3, 6)", "for step in x.unbind(1):", "    h, «_¦c» = self.rnn(step, (h, c))", "return self.head(h)"),
}  # fmt: skip


def two_layers(*statements, init="", inputs="x=4,6"):
    init = lines("self.a, self.b = nn.Linear(6, 8), nn.Linear(8, 2)", init)
    return Case(inputs, init, lines("h = self.a(x)", *statements, "return self.b(h)"))


DISCARDED_RESULT = {
    "function": two_layers("«¦h = »F.gelu(h)"),
    "layer": two_layers("«¦h = »self.act(h)", init="self.act = nn.Tanh()"),
    "dropout": two_layers("h = h.relu()", "«¦h = »self.drop(h)", init="self.drop = nn.Dropout(0.2)"),
    "batch norm": two_layers("«¦h = »self.norm(h)", init="self.norm = nn.BatchNorm1d(8, affine=False)"),
    "clamp": two_layers("«¦h = »h.clamp(min=0)"),
    "residual": two_layers("«¦h = »h + h.tanh()"),
    "add": two_layers("«¦h = »h.add(h.tanh())"),
    "scatter": two_layers("«¦h = »h.scatter(1, h.argmax(1, keepdim=True), 0.0)"),
    "transpose": Case("x=4,6,6", "self.a = nn.Conv1d(6, 2, 1)", lines("«¦x = »x.permute(0, 2, 1)", "return self.a(x)")),
    "misspelt name": two_layers("«hh¦h» = F.relu(h)"),
    "overwritten": Case("x=4,6", "self.a, self.b = nn.Linear(6, 8), nn.Linear(8, 2)", lines("h = self.a(x)", "out = h.relu()", "out = self.b(«h¦out»)", "return out")),
    "layer built and not called": two_layers("«nn.ReLU()(h)¦h = nn.ReLU()(h)»"),
    "dropout in eval mode": two_layers("h = h.tanh()", "«¦h = »F.dropout(h, 0.5, self.training)"),
    "own module": two_layers("«¦h = »self.shift(h)", init=lines("class Shift(nn.Module):", "    def forward(self, h):", "        return h + torch.arange(8.0)", "self.shift = Shift()")),
    "indexed twice": two_layers("h = h.tanh().clone()", "h[torch.tensor([0, 2])«][:¦», 0] = 0"),
}  # fmt: skip


def stack(*statements):
    return Case(
        "x=4,6",
        lines(*statements),
        lines("for layer in self.layers:", "    x = layer(x).tanh()", "return x"),
    )


REPEATED_LAYER = {
    "multiplied": stack("self.layers = nn.ModuleList(«3 * [nn.Linear(6, 6)]¦[nn.Linear(6, 6) for _ in range(3)]»)"),
    "comprehension": stack("layer = nn.Linear(6, 6)", "self.layers = nn.ModuleList([«layer¦copy.deepcopy(layer)» for _ in range(3)])"),
    "appended": stack("layer, self.layers = nn.Linear(6, 6), nn.ModuleList()", "for _ in range(3):", "    self.layers.append(«layer¦copy.deepcopy(layer)»)"),
    "with activations": stack("self.layers = nn.Sequential(*«[nn.Linear(6, 6), nn.ReLU()] * 2¦[m for _ in range(2) for m in (nn.Linear(6, 6), nn.ReLU())]»)"),
    "with an optional norm": stack("layers = «[nn.Linear(6, 6)] * 3¦[nn.Linear(6, 6) for _ in range(3)]»", "if self.training:", "    layers.append(nn.LayerNorm(6))", "self.layers = nn.Sequential(*layers)"),
    "shallow copies": stack("layer = nn.Linear(6, 6)", "self.layers = nn.ModuleList(copy.«copy¦deepcopy»(layer) for _ in range(3))"),
    "wrapped": stack("layer = nn.Linear(6, 6)", "self.layers = nn.ModuleList(nn.Sequential(«layer¦copy.deepcopy(layer)», nn.ReLU()) for _ in range(3))"),
    "dictionary": Case("x=4,6", "self.heads = nn.ModuleDict(«dict.fromkeys('ab', nn.Linear(6, 2))¦{key: nn.Linear(6, 2) for key in 'ab'}»)", "return [head(x) for head in self.heads.values()]"),
    "one batch norm": Case("x=4,6", lines("self.a, self.b = nn.Linear(6, 6, False), nn.Linear(6, 6, False)", "self.norm = nn.BatchNorm1d(6)", "«¦self.other = nn.BatchNorm1d(6)»"), "return self.«norm¦other»(self.b(self.norm(self.a(x)).relu()))"),
}  # fmt: skip


def middle(layer):
    return two_layers("h = self.middle(h).tanh()", init=f"self.middle = nn.{layer}")


SUSPICIOUS_ARGUMENT = {
    "slope": two_layers("h = F.leaky_relu(h, «¦inplace=»True)"),
    "features for a slope": middle("LeakyReLU(«8¦0.1»)"),
    "momentum": middle("BatchNorm1d(8, «¦momentum=»0.1)"),
    "two sizes": middle("LayerNorm(8«, 8¦»)"),
    "affine": middle("BatchNorm1d(8, «¦affine=»True)"),
    "group norm": middle("GroupNorm(2, 8«, 1¦»)"),
    "dropout in place": middle("Dropout(«¦inplace=»True)"),
    "training for a rate": two_layers("h = F.dropout(h.tanh(), «¦training=»self.training)"),
    "order": two_layers("h = F.normalize(h, «¦dim=»-1)"),
    "norm": two_layers("h = h * h.norm(«-1¦dim=-1, keepdim=True»)"),
    "bounds": two_layers("h = h.clamp(«1, -1¦-1, 1»)"),
    "size": Case("x=2,3,8,8", "self.up = nn.Upsample(«¦scale_factor=»2)", "return self.up(x)"),
    "batch first for a dropout": Case("x=10,3,8", "self.attend = nn.MultiheadAttention(8, 2, «True¦0.0»)", "return self.attend(x, x, x)[0]"),
    "one recurrent layer": recurrent("LSTM(4, 6, «¦2, »batch_first=True, dropout=0.3)", 6, RUN, "return self.head(out)"),
}  # fmt: skip

UNSAVED_TENSOR = {
    "permutation": two_layers("h = h[:, self.order].tanh()", init="«self.order = torch.randperm(8)¦self.register_buffer('order', torch.randperm(8))»"),
    "through a name": two_layers("h = (h @ self.mix).tanh()", init=lines("q, _ = torch.linalg.qr(torch.randn(8, 8))", "«self.mix = q¦self.register_buffer('mix', q)»")),
    "filled later": two_layers("h = (h @ self.mix).tanh()", init=lines("«self.mix = torch.empty(8, 8)¦self.register_buffer('mix', torch.empty(8, 8))»", "nn.init.orthogonal_(self.mix)")),
    "mask": two_layers("h = (h * self.keep).tanh()", init="«self.keep = (torch.rand(8) > 0.5).float()¦self.register_buffer('keep', (torch.rand(8) > 0.5).float())»"),
    "not persistent": two_layers("h = (h @ self.mix).tanh()", init="self.register_buffer('mix', torch.randn(8, 8)«, persistent=False¦»)"),
    "list": two_layers("h = (h + self.shifts[0]).tanh() + self.shifts[1]", init="«self.shifts = [torch.randn(8) for _ in range(2)]¦self.register_buffer('shifts', torch.randn(2, 8))»"),
    "running mean": two_layers("if self.training:", "    self.mean = 0.9 * self.mean + 0.1 * h.mean(0).detach()", "h = (h - self.mean).tanh()", init="«self.mean = torch.zeros(8)¦self.register_buffer('mean', torch.zeros(8))»"),
    "running mean, in place": two_layers("if self.training:", "    self.mean.lerp_(h.detach().mean(0), 0.1)", "h = (h - self.mean).tanh()", init="«self.mean = torch.zeros(8)¦self.register_buffer('mean', torch.zeros(8))»"),
    "from a helper": two_layers("h = (h @ self.mix).tanh()", init=lines("def draw():", "    return torch.randn(8, 8) / 3", "«self.mix = draw()¦self.register_buffer('mix', draw())»")),
}  # fmt: skip

MISTAKES = {
    "scrambled-reshape": SCRAMBLED_RESHAPE,
    "softmax-wrong-axis": SOFTMAX_WRONG_AXIS,
    "ineffective-mask": INEFFECTIVE_MASK,
    "wrong-rnn-state": WRONG_RNN_STATE,
    "discarded-result": DISCARDED_RESULT,
    "repeated-layer": REPEATED_LAYER,
    "suspicious-argument": SUSPICIOUS_ARGUMENT,
    "unsaved-tensor": UNSAVED_TENSOR,
}

SOUND = {
    "stacked frames": Case("x=2,16,4", "self.a, self.b = nn.Linear(4, 8), nn.Linear(16, 2)", """
        b, t, _ = x.shape
        return self.b(self.a(x).tanh().reshape(b, t // 2, -1))"""),
    "features into steps": Case("x=2,4,4", "self.a, self.rnn = nn.Linear(4, 8), nn.GRU(4, 3, batch_first=True)", "return self.rnn(self.a(x).view(2, 4 * 2, 4))[0]"),
    "group norm by hand": Case("x=2,3,2,2", "self.a, self.b = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 2, 1)", """
        h = self.a(x)
        groups = h.view(2, 4, -1)
        return self.b(((groups - groups.mean(2, True)) / groups.std(2, keepdim=True)).view_as(h))"""),
    "heads folded, time first": Case("x=8,8,64", "self.a = nn.Linear(64, 64)", """
        h = self.a(x).view(8, 8 * 8, 8).transpose(0, 1)
        return ((h @ h.mT).softmax(-1) @ h).transpose(0, 1).reshape(8, 8, 64)"""),
    "chunks": Case("x=4,16,4", "self.a = nn.Linear(4, 4)", """
        h = self.a(x).view(-1, 4, 4)
        return F.scaled_dot_product_attention(h, h, h).view(4, 16, 4)"""),
    "blocks against their halos": Case("x=2,4,16", "self.q = nn.Conv1d(4, 4, 1)", """
        blocks = self.q(x).view(32, 4, 1)
        return (blocks * F.pad(x, (1, 1)).unfold(2, 6, 4).reshape(32, 1, 6)).sum()"""),
    "relative shift": Case("x=2,6,8", "self.places = nn.Parameter(torch.randn(6, 8))", """
        shifted = F.pad(x @ self.places.T, (1, 0)).view(2, 7, 6)[:, 1:]
        return (x @ x.mT + shifted).softmax(-1) @ x"""),
    "Gram matrix": Case("x=1,3,4,4", "self.a = nn.Conv2d(3, 16, 1)", lines("h = self.a(x).view(16, 16)", "return h @ h.T")),
    "periods": Case("x=2,3,12", "self.a = nn.Conv2d(3, 4, (3, 1))", "return self.a(x.view(2, 3, 4, 3)).flatten(1)"),
    "patches of each series": Case("x=2,4,16", "self.a = nn.Linear(4, 8)", "return self.a(x.reshape(2 * 4, 4, 4)).view(2, 4, -1)"),
    "all pairs": Case("x=2,5,4", "self.a = nn.Linear(4, 4)", "return self.a(x.repeat(1, 5, 1) * x.repeat_interleave(5, 1))"),
    "symmetric scores": Case("x=2,5,4", "", lines("s = x @ x.mT", "return s.flatten(1) + s.mT.flatten(1)")),
    "slot attention": Case("x=2,10,8 slots=2,3,8", "self.q = nn.Linear(8, 8)", """
        share = (self.q(slots) @ x.mT).softmax(1) + 1e-8
        return (share / share.sum(-1, keepdim=True)) @ x"""),
    "slot attention, normalised last": Case("x=2,10,8", "self.slots = nn.Parameter(torch.randn(3, 8))", """
        share = (self.slots @ x.mT).softmax(1)
        return share @ x / share.sum(-1, keepdim=True)"""),
    "clusters": Case("x=2,10,8", "self.assign = nn.Linear(8, 3)", "return self.assign(x).softmax(-1).mT @ x"),
    "residuals to clusters": Case("x=2,10,8", "self.assign, self.centres = nn.Linear(8, 3), nn.Parameter(torch.randn(3, 8))", "return ((x[:, :, None] - self.centres) * self.assign(x).softmax(-1)[..., None]).sum(1)"),
    "attention both ways": Case("x=2,5,8 y=2,7,8", "", lines("s = x @ y.mT", "return s.softmax(2) @ y, s.softmax(1).mT @ x")),
    "query to context": Case("x=2,5,8 y=2,7,8", "", lines("s = x @ y.mT", "return s.softmax(2) @ s.softmax(1).mT @ x")),
    "expected value": Case("x=2,5,8", "self.a = nn.Linear(8, 4)", "return (self.a(x).softmax(-1) * torch.arange(4.0)).sum(-1)"),
    "soft dice": Case("x=2,3,10 y=2,4,10", "self.a = nn.Conv1d(3, 4, 1)", "return (self.a(x).softmax(1) * y).sum(2).mean()"),
    "queries and keys masked": attention("both = mask[:, None, :, None] & mask[:, None, None]", "weights = scores.masked_fill(~both, -1e9).softmax(-1) * mask[:, None, :, None]", inputs=MASKED),
    "masked twice and normalised": attention("keep = mask[:, None, None]", "weights = (scores * keep).softmax(-1) * keep", "weights = weights / (weights.sum(-1, True) + 1e-9)", inputs=MASKED),
    "empty rows zeroed": attention("hide = ~mask[:, None, None]", "weights = scores.masked_fill(hide, -math.inf).softmax(-1).masked_fill(hide, 0)", inputs=MASKED),
    "sliding window": attention("far = (torch.arange(t)[:, None] - torch.arange(t)).abs() > 2", "weights = scores.masked_fill(far, -1e9).softmax(-1)"),
    "look ahead": attention("weights = scores.masked_fill(torch.ones(t, t).triu(4).bool(), -1e9).softmax(-1)"),
    "both directions": attention("later = torch.ones(t, t).triu(1).bool()", "weights = scores.masked_fill(later, -1e9).softmax(-1) + scores.masked_fill(later.T, -1e9).softmax(-1)"),
    "cosines and a temperature": attention("weights = (scores.tanh().masked_fill(torch.eye(t).bool(), -1) / 0.01).softmax(-1)"),
    "padded rows zeroed": Case("x=3,10,8 mask=3,10:bool", "self.head = nn.Linear(8, 5)", "return (self.head(x) * mask[..., None]).log_softmax(-1)"),
    "top scores": attention("weights = scores.masked_fill(scores < scores.topk(3).values[..., -1:], -1e9).softmax(-1)"),
    "integer relations": attention("weights = (scores + relations[:, None]).softmax(-1)", inputs="x=3,10,24 relations=3,10,10:float32"),
    "both ends": recurrent(BOTH_WAYS, 24, RUN, "return self.head(torch.cat([out[:, 0], out[:, -1]], 1))"),
    "last step as a query": recurrent(BOTH_WAYS, 12, RUN, "return self.head(((out[:, -1:] @ out.mT).softmax(-1) @ out)[:, 0])"),
    "every layer": recurrent(BOTH_WAYS, 24, RUN, "return self.head(h.transpose(0, 1).flatten(1))"),
    "gathered ends": recurrent("GRU(4, 6, batch_first=True)", 6, "return self.head(self.rnn(x)[0][torch.arange(3), torch.tensor([9, 4, 5])])"),
    "in place": two_layers("h.mul_(2)", "self.act(h)", init="self.act = nn.ReLU(True)"),
    "kept for later": two_layers("self.seen = h.softmax(1)", "h = h.tanh()"),
    "read in another mode": two_layers("shares = h.softmax(1)", "if not self.training:", "    return shares", "h = h.tanh()"),
    "shared on request": stack("self.shares = True", "layer = nn.Linear(6, 6)", "self.layers = nn.ModuleList(layer if self.shares else nn.Linear(6, 6) for _ in range(3))"),
    "shared under a name": stack("self.shared = nn.Linear(6, 6)", "self.layers = nn.ModuleList([self.shared] * 3)"),
    "one activation": stack("act = nn.PReLU()", "self.layers = nn.Sequential(nn.Linear(6, 6), act, nn.Linear(6, 6), act)"),
    "two towers": Case("x=4,6 y=4,6", "self.tower = nn.Sequential(nn.Linear(6, 6, False), nn.BatchNorm1d(6))", "return self.tower(x) - self.tower(y)"),
    "large eps by name": middle("LayerNorm(8, eps=0.5)"),
    "constant table": two_layers("h = (h + self.table).tanh()", init="self.table = torch.arange(8.0).sin()"),
    "seeded": two_layers("h = (h @ self.mix).tanh()", init="self.mix = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))"),
    "sized by a probe": two_layers("h = (h + self.zero).tanh()", init=lines("probe = torch.randn(1, 6)", "self.zero = torch.zeros(self.a(probe).shape[1])")),
    "carried state": Case("x=3,10,4", "self.rnn, self.state = nn.GRU(4, 6, batch_first=True), torch.randn(1, 3, 6)", lines("out, state = self.rnn(x, self.state)", "self.state = state.detach()", "return out")),
    "zeroed and then hidden": attention("scores = scores * mask[:, None, None]", "weights = scores.masked_fill(scores == 0, -1e9).softmax(-1)", inputs=MASKED),
    "groups of a codebook": Case("x=2,6,8", "self.a, self.codes = nn.Linear(8, 12), nn.Parameter(torch.randn(6, 4))", "return (self.a(x).view(-1, 6).softmax(-1) @ self.codes).view(2, 6, 8)"),
    "samples of one step": Case("x=3,1,4", "self.rnn = nn.GRU(4, 6, batch_first=True)", "return sum(self.rnn(x + torch.randn_like(x))[0] for _ in range(4))"),
    "empty sequence of features": Case("x=3,0,4", "self.rnn = nn.GRU(4, 6)", "return self.rnn(x)[0][-1]"),
}  # fmt: skip
