"""The registry of patches, and what happens when a new torch has moved a hook."""

import importlib
import pkgutil
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import shapecheck
from shapecheck._compat import patches
from shapecheck._compat.patches import Patches
from shapecheck._compat.self_test import verify_hooks


@pytest.fixture
def library(monkeypatch):
    class Loader:
        @classmethod
        def load(cls, name):
            return cls.__name__, name

    module = types.ModuleType("library")
    module.Loader, module.answer, module.FLAG = Loader, lambda: 42, False
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setattr(patches, "REGISTRY", [])
    return module


def test_patches_apply_to_one_thread_for_one_block(library):
    group, before = Patches(), (dict(vars(library)), dict(vars(library.Loader)))
    group.replaces("library:answer")(lambda step, original: original() + step)
    group.replaces("library:Loader.load")(lambda _, load, cls, name: load(cls, name.upper()))
    group.sets(True, "library:FLAG", "library:ABSENT?")
    with group.applied(1), ThreadPoolExecutor() as pool:
        kept = library.answer
        assert (kept(), pool.submit(kept).result(), library.FLAG) == (43, 42, True)
        assert type("Sub", (library.Loader,), {}).load("a") == ("Sub", "A")
    assert kept() == 42
    assert (vars(library), vars(library.Loader)) == before


def test_each_block_has_its_own_context_and_the_present_original(library):
    group = Patches()
    group.replaces("library:answer")(lambda step, original: original() + step)
    for _ in range(2):
        with group.applied(1):
            with group.applied(10):
                assert library.answer() == 53
            assert library.answer() == 43
    library.answer = lambda: 0
    with group.applied(2):
        assert library.answer() == 2


def test_a_missing_target_is_refused_and_leaves_nothing_patched(library):
    group = Patches()
    group.returns(0, "library:answer", "library:moved")
    with pytest.raises(shapecheck.CannotCheckError, match=r"has no `library\.moved`"):
        group.applied().__enter__()
    assert not hasattr(library.answer, "__wrapped__")


@pytest.mark.parametrize("packages", [["torch"], pytest.param(None, marks=pytest.mark.slow)])
def test_every_registered_target_exists(packages):
    for found in pkgutil.walk_packages(shapecheck.__path__, "shapecheck."):
        if not found.name.endswith("__main__"):
            importlib.import_module(found.name)
    targets = [t for group in patches.REGISTRY for t in group.handlers if not t.endswith("?")]
    assert len(targets) > 20
    for target in targets:
        package = target.partition(":")[0].partition(".")[0]
        if package in packages if packages else find_spec(package):
            patches.resolve(target)


@pytest.mark.parametrize("moved", ["bypassed", "renamed"])
def test_a_torch_that_has_moved_a_hook_is_refused(monkeypatch, moved):
    monkeypatch.setattr(nn.Module, "__call__", nn.Module._call_impl)
    if moved == "renamed":
        monkeypatch.delattr(nn.Module, "_call_impl")
    verify_hooks.cache_clear()
    with pytest.raises(shapecheck.CannotCheckError, match=r"Module\._call_impl") as refusal:
        shapecheck.analyze(nn.Linear(2, 2), (2,))
    assert f"does not work with torch {torch.__version__}" in str(refusal.value)
