import argparse
import json
import os
import threading
import zipfile
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shapecheck import CannotCheckError
from shapecheck.rules.errors.checkpoint_mismatch import mismatches


def net(width=8, classes=3, head="head"):
    layers = {"fc": nn.Linear(4, width), "norm": nn.BatchNorm1d(width)}
    return nn.Sequential(OrderedDict(layers | {head: nn.Linear(width, classes)}))


def save_zip(content, path):
    torch.save(content, path)


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


def save_safetensors(content, path):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for key, tensor in content.items():
        offsets = [end, end := end + 4 * tensor.numel()]
        header[key] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": offsets}
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + bytes(end))


every_format = pytest.mark.parametrize("save", [save_zip, save_legacy, save_safetensors])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


@pytest.fixture
def said(path):
    def said(content, model=None, save=save_zip):
        save(content, path)
        found = mismatches(net() if model is None else model, path)
        return [f"{finding.message} {finding.help}" for finding in found]

    return said


@every_format
def test_matching_weights_load_whatever_their_dtype(said, save):
    assert said(net().half().state_dict(keep_vars=True), save=save) == []


@every_format
def test_a_changed_width(said, save):
    [text] = said(net(width=16).state_dict(), save=save)
    assert "`fc.weight` is (16, 4) in the file, (8, 4) in the model" in text
    assert "a width changed from 16 to 8" in text


def test_no_cause_is_made_up_for_another_models_weights(said):
    [kernel] = said(nn.Conv1d(2, 2, 3).state_dict(), nn.Conv1d(2, 2, 5))
    [keys] = said(net().state_dict(), nn.Linear(2, 2))
    assert "width" not in kernel and "prefix" not in keys


def test_causes_are_peeled_one_by_one(said):
    state = {f"module._orig_mod.{key}": value for key, value in net(classes=5).state_dict().items()}
    wrapped, prefixed, resized = said({"args": argparse.Namespace(lr=1), "state_dict": state})
    assert "checkpoint['state_dict']" in wrapped
    assert "`module._orig_mod.` prefix" in prefixed
    assert "train `head` anew" in resized


def test_the_weights_are_found_among_the_optimizers_tensors(said):
    moments = {f"moment{i}": torch.ones(1) for i in range(20)}
    [text] = said({"optimizer": {"state": {0: moments}}, "net": net().state_dict()})
    assert "checkpoint['net']" in text


@pytest.mark.parametrize(
    ("saved", "model", "cause"),
    [
        (nn.DataParallel(net()), net(), "`module.` prefix, from a model wrapped in DataParallel"),
        (net(), nn.ModuleDict({"backbone": net()}), "lack the `backbone.` prefix"),
        (nn.ModuleList([nn.DataParallel(net())]), nn.ModuleList([net()]), "hold `.module.`"),
        (net(head="out"), net(), "rename `out` to `head`"),
        (net()[:2], net(), "2 missing: `head.weight`, `head.bias`"),
        (net(), net()[:2], "2 unexpected: `head.weight`, `head.bias`"),
    ],
)
def test_causes_in_the_names(said, saved, model, cause):
    [text] = said(saved.state_dict(), model)
    assert cause in text


def test_tied_weights_that_were_saved_once(said):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    model[1].weight = model[0].weight
    [text] = said({"0.weight": model[0].weight}, model, save_safetensors)
    assert "tied" in text


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    dropped=st.sets(st.sampled_from(list(net().state_dict())), max_size=2),
    extra=st.sampled_from([{}, {}, {"epoch": 3}, {"fc.bias": torch.ones(1, 8)}, {"fc.bias": 1}]),
    versioned=st.booleans(),
)
def test_the_verdict_is_that_of_load_state_dict(tmp_path_factory, dropped, extra, versioned):
    state = net().state_dict()
    for key in dropped:
        del state[key]
    state.update(extra)
    path = tmp_path_factory.getbasetemp() / "verdict.pt"
    torch.save(state if versioned else dict(state), path)
    try:
        net().load_state_dict(torch.load(path))
    except RuntimeError:
        assert mismatches(net(), path)
    else:
        assert not mismatches(net(), path)


def test_the_models_own_loading_hooks_count(said):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(4, 2, bias=False))
    assert said({"weight_g": torch.ones(2, 1), "weight_v": torch.ones(2, 4)}, model) == []


def test_the_model_is_left_as_it_was(said):
    model = nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(2))
    model.lock = threading.Lock()
    weight = model[0].weight.clone()
    assert said(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).state_dict(), model) == []
    assert model[1].has_uninitialized_params()
    assert torch.equal(model[0].weight, weight)


def test_shards_are_read_through_their_index(tmp_path):
    state = net().state_dict()
    files = {key: f"{key.partition('.')[0]}.safetensors" for key in state}
    for file in set(files.values()):
        save_safetensors({key: state[key] for key in state if files[key] == file}, tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    assert mismatches(net(), index) == []


@pytest.mark.parametrize("save", [save_zip, save_legacy])
def test_no_pickled_code_runs(said, save, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in (MakesFolder(), {**net().state_dict(), "extra": MakesFolder()}):
        with pytest.raises(CannotCheckError, match=r"pickled `\w+\.mkdir`"):
            said(content, save=save)
    with pytest.raises(CannotCheckError, match=r"pickled `.*Sequential`.*model\.state_dict"):
        said(net(), save=save)
    assert not (tmp_path / "ran").exists()


@every_format
@pytest.mark.parametrize("kept", [20, 300, -1])
def test_a_truncated_file(path, save, kept):
    save(net().state_dict(), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CannotCheckError, match="truncated"):
        mismatches(net(), path)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "cannot read"),
        (lambda path: path.mkdir(), "cannot read"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "not a checkpoint"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs"),
        (lambda path: torch.save(torch.ones(3), path), "no state dict"),
    ],
)
def test_a_foreign_file(path, write, cause):
    write(path)
    with pytest.raises(CannotCheckError, match=cause):
        mismatches(net(), path)


def test_another_kind_of_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights.npy", "")
    with pytest.raises(CannotCheckError, match=r"not one from `torch\.save`"):
        mismatches(net(), path)
