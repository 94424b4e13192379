"""Stand-ins for torchvision's common data sets, with the right shapes, lengths and classes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from shapecheck._compat.patches import Function, Patches

if TYPE_CHECKING:
    from shapecheck.trace.script_session import ScriptSession

PATCHES = Patches()

_PHOTO = (375, 500, 3)  # photographs differ in size; this is ImageNet's commonest
_STANDS_IN = "_shapecheck_stands_in"
_CIFAR_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()


class _Facts(NamedTuple):
    module: str
    lengths: Mapping[Any, int]  # by `split`, or by `train`
    image: tuple[int, ...]  # as the class keeps it
    classes: int
    in_memory: bool = True  # whether it holds its images in `data`, and reads no files


_DIGITS = _Facts("mnist", {True: 60_000, False: 10_000}, (28, 28), 10)
_CIFAR = _Facts("cifar", {True: 50_000, False: 10_000}, (32, 32, 3), 10)
_DATASETS = {
    "MNIST": _DIGITS,  # and its subclasses, FashionMNIST and KMNIST
    "CIFAR10": _CIFAR,
    "USPS": _Facts("usps", {True: 7291, False: 2007}, (16, 16), 10),
    "SVHN": _Facts("svhn", {"train": 73_257, "test": 26_032, "extra": 531_131}, (3, 32, 32), 10),
    "STL10": _Facts(
        "stl10",
        {"train": 5000, "test": 8000, "unlabeled": 100_000, "train+unlabeled": 105_000},
        (3, 96, 96),
        10,
    ),
    "ImageNet": _Facts("imagenet", {"train": 1_281_167, "val": 50_000}, _PHOTO, 1000, False),
    "Food101": _Facts("food101", {"train": 75_750, "test": 25_250}, (512, 512, 3), 101, False),
    "Flowers102": _Facts(
        "flowers102", {"train": 1020, "val": 1020, "test": 6149}, _PHOTO, 102, False
    ),
    "OxfordIIITPet": _Facts("oxford_iiit_pet", {"trainval": 3680, "test": 3669}, _PHOTO, 37, False),
    "Caltech101": _Facts("caltech", {None: 8677}, _PHOTO, 101, False),
    "EuroSAT": _Facts("eurosat", {None: 27_000}, (64, 64, 3), 10, False),
    "GTSRB": _Facts("gtsrb", {"train": 26_640, "test": 12_630}, (48, 48, 3), 43, False),
    "CelebA": _Facts(
        "celeba",
        {"train": 162_770, "valid": 19_867, "test": 19_962, "all": 202_599},
        (218, 178, 3),
        40,
        False,
    ),
}
# For each split: the lengths for training and testing, and the labels.
_EMNIST = {
    "byclass": (697_932, 116_323, range(62)),
    "bymerge": (697_932, 116_323, range(47)),
    "balanced": (112_800, 18_800, range(47)),
    "letters": (124_800, 20_800, range(1, 27)),
    "digits": (240_000, 40_000, range(10)),
    "mnist": (60_000, 10_000, range(10)),
}
_MOST_BYTES = 2**28  # of images that are really stored


def _targets(method: str, names: Any = _DATASETS) -> list[str]:
    return [f"torchvision.datasets.{_DATASETS[x].module}:{x}.{method}?" for x in names]


@PATCHES.replaces(*_targets("__init__"))
def _build(session: ScriptSession, init: Function, dataset: Any, *args: Any, **kwargs: Any) -> None:
    """Data that is on disk is used as it is."""
    given = inspect.signature(init).bind(dataset, *args, **kwargs)
    given.apply_defaults()
    if "download" in given.arguments:
        given.arguments["download"] = False
    try:
        init(*given.args, **given.kwargs)
    except (RuntimeError, FileNotFoundError):
        options = {**given.arguments, **given.arguments.get("kwargs", {})}
        if not _stand_in(dataset, options):
            raise
        name = type(dataset).__name__
        session.assume(f"{name} is not on disk, so made-up samples of its shape stand in for it")


def _stand_in(dataset: Any, options: Mapping[str, Any]) -> bool:
    """False if it is asked for something that these stand-ins lack, such as masks."""
    kinds = [kind.__name__ for kind in type(dataset).__mro__]
    name = next(kind for kind in kinds if kind in _DATASETS)
    facts = _DATASETS[name]
    length = facts.lengths.get(options.get("split", options.get("train")))
    labels = range(100 if "CIFAR100" in kinds else facts.classes)
    if "EMNIST" in kinds:
        train, test, labels = _EMNIST[dataset.split]
        length = train if options["train"] else test
    wanted = options.get("target_type", options.get("target_types", "category"))
    if length is None or wanted not in ("category", "attr", ["category"], ["attr"]):
        return False
    targets = np.resize(np.array(labels), length)
    dataset.transform = options.get("transform")
    dataset.target_transform = options.get("target_transform")
    dataset.targets = torch.from_numpy(targets) if name == "MNIST" else targets.tolist()
    dataset.labels, dataset._labels = targets, targets.tolist()
    images = _images(facts, length if facts.in_memory else 1)
    dataset.data = torch.from_numpy(images) if name == "MNIST" else images
    if name != "MNIST":
        names = [f"class {label}" for label in labels]
        dataset.classes = _CIFAR_CLASSES if name == "CIFAR10" and len(labels) == 10 else names
        dataset.class_to_idx = {name: label for label, name in enumerate(dataset.classes)}
    setattr(dataset, _STANDS_IN, not facts.in_memory)
    return True


def _images(facts: _Facts, length: int) -> Any:
    noise = np.random.default_rng(0).integers(
        256, size=(min(length, 61), *facts.image), dtype=np.uint8
    )
    shape = (length, *facts.image)
    is_huge = length * noise[0].size > _MOST_BYTES
    return np.broadcast_to(noise[0], shape) if is_huge else np.resize(noise, shape)


_FROM_FILES = [name for name, facts in _DATASETS.items() if not facts.in_memory]


@PATCHES.replaces(*_targets("__len__", _FROM_FILES))
def _length(session: ScriptSession, original: Function, dataset: Any) -> Any:
    return len(dataset.targets) if getattr(dataset, _STANDS_IN, False) else original(dataset)


@PATCHES.replaces(*_targets("__getitem__", _FROM_FILES))
def _sample(session: ScriptSession, original: Function, dataset: Any, index: int) -> Any:
    if not getattr(dataset, _STANDS_IN, False):
        return original(dataset, index)
    from PIL import Image

    image, target = Image.fromarray(dataset.data[0]), dataset.targets[index]
    if any(kind.__name__ == "CelebA" for kind in type(dataset).__mro__):
        target = (torch.arange(len(dataset.classes)) + target) % 2  # its attributes
    image = dataset.transform(image) if dataset.transform else image
    return image, dataset.target_transform(target) if dataset.target_transform else target
