"""One of two processes that train under DDP and `fully_shard`. Prints each run's peak as JSON.

The profiler misses what gloo's own threads free, so this adds up the live storages instead.
"""

import gc
import json
import sys
import weakref

import torch
import torch.distributed as dist
from real_memory import train_twice
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

CASES = {  # the model's arguments, the batch, and shapecheck's options
    "ddp": ({}, 8, {"strategy": "ddp"}),
    "ddp, large batch": ({}, 2048, {"strategy": "ddp"}),
    "fsdp": ({}, 8, {"strategy": "fsdp"}),
    "fsdp, large batch": ({}, 2048, {"strategy": "fsdp"}),
    "fsdp, large vocabulary": ({"vocabulary": 8000}, 8, {"strategy": "fsdp"}),
    "fsdp, reentrant checkpoints": ({"recompute": True}, 256, {"strategy": "fsdp"}),
    "fsdp, eval": ({}, 8, {"strategy": "fsdp", "mode": "eval"}),
    "fsdp, policy": ({"vocabulary": 2000}, 8, {"strategy": "fsdp", "precision": "bf16-mixed"}),
}


class Model(nn.Module):
    def __init__(self, vocabulary=100, recompute=False):
        super().__init__()
        self.recompute = recompute
        self.embed, self.head = nn.Embedding(vocabulary, 128), nn.Linear(128, vocabulary)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in range(4)
        )

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True) if self.recompute else block(x)
        return self.head(x)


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


def peak(arguments, batch, options, mesh):
    gc.collect()
    with LiveStorages() as live:
        model = Model(**arguments)
        if options["strategy"] == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            dtypes = (torch.bfloat16, torch.float32) if "precision" in options else ()
            for module in (*model.blocks, model):
                fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(*dtypes))
            live.peak = 0  # the whole model need never be on the device
        ids = torch.zeros(batch, dtype=torch.int64)
        if options.get("mode") == "eval":
            torch.no_grad()(model)(ids)
        else:
            train_twice(model, ids, ids.clone(), torch.optim.AdamW)
    return live.peak


if __name__ == "__main__":
    rank, meeting = sys.argv[1:]
    dist.init_process_group("gloo", init_method=meeting, rank=int(rank), world_size=2)
    # Gloo's reduce-scatter copies its input, as NCCL's does not, so FSDP gets a group that is idle.
    mesh = DeviceMesh.from_group(dist.new_group(backend="fake"), "cpu")
    cases = {name: case for name, case in CASES.items() if rank == "0" or "ddp" in name}
    print(json.dumps({name: peak(*case, mesh) for name, case in cases.items()}))
    dist.barrier()
    dist.destroy_process_group()
