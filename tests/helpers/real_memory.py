"""The oracle for memory: the peak that the CPU allocator reaches in a real run."""

import gc

import torch
import torch.nn.functional as F
from torch._C._profiler import _EventType


def allocator_peak(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
        gc.collect()
    pending = list(profile.profiler.kineto_results.experimental_event_tree())
    changes = []
    while pending:
        event = pending.pop()
        pending += event.children
        if event.tag == _EventType.Allocation:
            changes.append((event.start_time_ns, event.extra_fields.alloc_size))
    level = peak = 0
    for _, change in sorted(changes):
        level += change
        peak = max(peak, level)
    return peak


def train_twice(model, batch, labels, make_optimizer, mixed=False):
    """The optimizer's state exists from the second step on."""
    optimizer = make_optimizer(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=mixed):
            loss = F.cross_entropy(model(batch), labels)
        loss.backward()
        optimizer.step()
