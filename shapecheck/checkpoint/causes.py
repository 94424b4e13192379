"""The likely causes of a refusal to load, each with what to do about it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from shapecheck.checkpoint.entries import StoredTensor
from shapecheck.checkpoint.locate import State, find_weights, splits
from shapecheck.checkpoint.trial import Refusal, Resized, model_shapes, try_loading
from shapecheck.report import TensorSpec

_MOST_KEYS = 4
_DEEPEST_WRAPPING = 3
_OTHER_MODEL = "check that the file is for this model, built with the same arguments"
_WRAPPERS = {"module.": "DataParallel or DistributedDataParallel", "_orig_mod.": "torch.compile"}


class Cause(NamedTuple):
    """One reason why a checkpoint does not load."""

    message: str
    help: str
    module: str | None = None  # the first layer concerned


def find_causes(model: nn.Module, content: object, file: str) -> Iterator[Cause]:
    """Nothing if `content` loads. After a cause with a sure repair, go on as if it were made."""
    wanted = model_shapes(model)
    path, state = find_weights(content, wanted, file)
    if path:
        index = "".join(f"[{key!r}]" for key in path)
        yield Cause(
            f"{file} is not a state dict: the weights are under its `{path[-1]}` key",
            f"load that entry: `model.load_state_dict(checkpoint{index})`",
        )
    stored = {key: value for key, value in state.items() if isinstance(value, StoredTensor)}
    if empty := [key for key, tensor in stored.items() if not tensor.has_data]:
        yield Cause(
            f"{file} holds no data for {some(empty)}: they were saved from the meta device",
            "save the model once its weights are on a real device",
        )
    refusal = try_loading(model, state)
    for _ in range(_DEEPEST_WRAPPING):
        repair = _repair_names(state, refusal, file) if refusal else None
        if repair is None:
            break
        cause, state = repair
        yield cause
        refusal = try_loading(model, state)
    if refusal is None:
        return
    if refusal.resized:
        yield _wrong_sizes(refusal.resized, file)
    if refusal.missing or refusal.unexpected:
        yield _wrong_keys(refusal, _key_advice(model, state, wanted, refusal), file)
    elif not refusal.resized:
        yield Cause(f"{file} does not load: {' '.join(refusal.message.split())}", "")


def _repair_names(state: State, refusal: Refusal, file: str) -> tuple[Cause, State] | None:
    """A change to all the keys at once that gives the model some of those it misses."""
    missing, unexpected = set(refusal.missing), set(refusal.unexpected)
    if prefix := _common_prefix(refusal.unexpected, missing, state):
        origin = f", from a model wrapped in {_WRAPPERS[prefix]}" if prefix in _WRAPPERS else ""
        return Cause(
            f"the keys in {file} have a `{prefix}` prefix{origin}",
            f"remove it: `{{k.removeprefix({prefix!r}): v for k, v in state.items()}}`",
        ), {key.removeprefix(prefix): value for key, value in state.items()}
    if (prefix := _common_prefix(refusal.missing, unexpected, state)) and unexpected >= {*state}:
        return Cause(
            f"the keys in {file} lack the `{prefix}` prefix that the model's have",
            f"load that part alone, or add it: `{{{prefix!r} + k: v for k, v in state.items()}}`",
        ), {prefix + key: value for key, value in state.items()}
    for name, wrapper in _WRAPPERS.items():
        inner = {key.replace(f".{name}", "."): value for key, value in state.items()}
        if len(inner.keys() & missing) > len(state.keys() - unexpected - inner.keys()):
            return Cause(
                f"some keys in {file} hold `.{name}`, from layers wrapped in {wrapper}",
                f"remove it: `{{k.replace('.{name}', '.'): v for k, v in state.items()}}`",
            ), inner
    return None


def _common_prefix(longer: Sequence[str], shorter: set[str], state: State) -> str:
    """The prefix whose removal turns most of `longer` into `shorter`, if it spoils no good key."""
    votes = Counter(head for key in longer for head, tail in splits(key) if tail in shorter)
    prefix = max(votes, key=votes.__getitem__, default="")
    if prefix in _WRAPPERS:
        return prefix
    good = state.keys() - longer - shorter
    spoils = any(key.startswith(prefix) for key in good)
    return "" if spoils or 2 * votes[prefix] <= len(longer) else prefix


def _wrong_sizes(resized: Sequence[Resized], file: str) -> Cause:
    lines = [
        f"`{key}` is {TensorSpec(stored, '')} in the file, {TensorSpec(wanted, '')} in the model"
        for key, stored, wanted in resized[:_MOST_KEYS]
    ]
    if len(resized) > _MOST_KEYS:
        lines.append(f"and {len(resized) - _MOST_KEYS} more")
    advice = _width_advice(resized) or "build the model as it was when the weights were saved"
    if len(layers := {_layer(key) for key, _, _ in resized}) == 1:
        advice += f"; or, to train `{layers.pop()}` anew, drop its keys and pass `strict=False`"
    count = "1 tensor has" if len(resized) == 1 else f"{len(resized)} tensors have"
    message = "\n".join([f"{count} the wrong size in {file}:", *lines])
    return Cause(message, advice, _layer(resized[0].key))


def _width_advice(resized: Sequence[Resized]) -> str:
    """Widths are a weight's first two sizes. They explain it all only if they move one way."""
    if any(len(old) != len(new) or old[2:] != new[2:] for _, old, new in resized):
        return ""
    pairs = (pair for _, old, new in resized for pair in zip(old, new, strict=True))
    widths = Counter((was, now) for was, now in pairs if was != now)
    if len({was < now for was, now in widths}) != 1:
        return ""
    [((was, now), _)] = widths.most_common(1)
    return f"a width changed from {was} to {now}: build the model with {was}"


def _wrong_keys(refusal: Refusal, advice: str, file: str) -> Cause:
    lines = [
        f"{len(keys)} {kind}: {some(keys)}"
        for kind, keys in (("missing", refusal.missing), ("unexpected", refusal.unexpected))
        if keys
    ]
    message = "\n".join([f"the keys in {file} are not the model's:", *lines])
    return Cause(message, advice, next(map(_layer, refusal.missing), None))


def _key_advice(
    model: nn.Module, state: State, wanted: Mapping[str, tuple[int, ...]], refusal: Refusal
) -> str:
    missing, unexpected = refusal.missing, refusal.unexpected
    if len({_layer(key) for key, _, _ in refusal.resized}) > 1:
        return _OTHER_MODEL
    if not missing:
        return "the model has lost layers since; `strict=False` skips their weights"
    if not unexpected and set(missing) <= _tied_to(model, state):
        return "what is missing is tied to weights that are there, so `strict=False` loads it all"
    if not unexpected:
        return "the model has gained layers since; `strict=False` leaves them untrained"
    stored = {key: getattr(state.get(key), "shape", None) for key in unexpected}
    old, new = _by_layer(stored), _by_layer({key: wanted.get(key) for key in missing})
    if list(old.values()) == list(new.values()):
        renames = [f"{was}` to `{now}" for was, now in zip(old, new, strict=True)]
        return f"the shapes agree, so layers seem renamed or renumbered: rename {some(renames)}"
    return _OTHER_MODEL


def _tied_to(model: nn.Module, state: State) -> set[str]:
    """The parameters that the file holds under one of their names."""
    named = dict(model.named_parameters(remove_duplicate=False))
    present = {id(parameter) for name, parameter in named.items() if name in state}
    return {name for name, parameter in named.items() if id(parameter) in present}


def _by_layer(shapes: Mapping[str, object]) -> dict[str, dict[str, object]]:
    layers: dict[str, dict[str, object]] = defaultdict(dict)
    for key, shape in shapes.items():
        layers[_layer(key)][key.rpartition(".")[2]] = shape
    return layers


def _layer(key: str) -> str:
    return key.rpartition(".")[0] or key


def some(names: Sequence[str]) -> str:
    shown = ", ".join(f"`{name}`" for name in names[:_MOST_KEYS])
    return f"{shown} and {len(names) - _MOST_KEYS} more" if len(names) > _MOST_KEYS else shown
