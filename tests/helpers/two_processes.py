"""One of two processes that train under DDP and `fully_shard`. Prints each run's peak as JSON.

The profiler misses what gloo's own threads free, so this adds up the live storages instead.
"""

import json
import sys
import weakref

import torch
import torch.distributed as dist
from real_memory import train_twice
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

BATCHES = (8, 2048)  # weights dominate, then activations


def build():
    def block():
        return nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))

    return nn.Sequential(*(block() for _ in range(4)))


class LiveStorages(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:  # let a DTensor turn this into operators on its shard
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if type(leaf) is torch.Tensor and leaf.is_cpu:
                self.storages.add(leaf.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def peak(strategy, batch, mesh):
    with LiveStorages() as live:
        model = build()
        if strategy == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            for module in (*model, model):
                fully_shard(module, mesh=mesh)
        labels = torch.zeros(batch, dtype=torch.int64)
        train_twice(model, torch.zeros(batch, 128), labels, torch.optim.AdamW)
    return live.peak


if __name__ == "__main__":
    rank, meeting = sys.argv[1:]
    dist.init_process_group("gloo", init_method=meeting, rank=int(rank), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    print(json.dumps([[s, b, peak(s, b, mesh)] for s in ("ddp", "fsdp") for b in BATCHES]))
    dist.barrier()
    dist.destroy_process_group()
