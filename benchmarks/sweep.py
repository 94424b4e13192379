"""Check every architecture of timm and transformers that builds, and list the warnings.

    python benchmarks/sweep.py [--as-users] [--sample] timm|transformers [NAME ...]

Several rules speak only of the user's own code. `--as-users` takes the library's models for that,
which makes the sweep a test of false alarms on public code. `--sample` takes one of each of timm's
families, without its other sizes. Models are built on meta, and take one training step.
"""

import argparse
import inspect
import os
import re
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

import shapecheck
from shapecheck.ir.sites import OWNERS, USER

BATCH, LENGTH = 2, 14
DEPTHS = ("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers")
SIZE_WORDS = "zepto|atto|femto|pico|nano|tiny|mini|small|medium|base|large|huge|giant|gigantic"


def timm_cases(sample):
    import timm

    families = {}
    for name in timm.list_models():
        families.setdefault(re.sub(rf"\d+|_?x*({SIZE_WORDS})", "", name), []).append(name)
    for names in families.values():
        for name in names[:1] if sample else names:
            yield name, partial(timm_case, name)


def timm_case(name):
    import timm

    size = timm.models.get_pretrained_cfg(name).input_size
    return lambda: timm.create_model(name), [{"x": (BATCH, *size)}]


def transformers_cases(sample):
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    return ((name, partial(transformers_case, name)) for name in MODEL_MAPPING_NAMES)


def transformers_case(name):
    import transformers

    config = transformers.AutoConfig.for_model(name)
    parts = [config, *filter(None, (getattr(config, part, None) for part in config.sub_configs))]
    for part in parts:
        shorten(part)
    kind = transformers.MODEL_MAPPING[type(config)]
    kind = kind[0] if isinstance(kind, tuple) else kind
    return lambda: kind(config).train(), transformers_inputs(kind, config)


def shorten(config):
    """Four layers show what all of them would, unless the configuration lists each one."""
    settings = vars(config)
    lengths = {len(item) for item in settings.values() if isinstance(item, list | tuple)}
    for name in DEPTHS:
        if type(settings.get(name)) is int and settings[name] > 4 and settings[name] not in lengths:
            with suppress(AttributeError, NotImplementedError):
                setattr(config, name, 4)


def transformers_inputs(kind, config):
    """Inputs to try in turn, since models of sound and video differ in their order of axes."""
    takes = inspect.signature(kind.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None) or 224
    sides = tuple(side) if isinstance(side, list | tuple) else (side, side)
    image = getattr(vision, "num_channels", 3), *sides
    audio = getattr(config, "encoder_config", None) or config
    mels = getattr(audio, "num_mel_bins", 80)
    shapes = {
        "pixel_values": [image, (getattr(vision, "num_frames", 2), *image)],
        "input_values": [(16_000,), (1, 15_360), (1024, mels)],
        "input_features": [(mels, 3000), (200, mels)],
    }
    ids = f"{BATCH},{LENGTH}:int64"
    text, main = {"input_ids": ids, "attention_mask": ids}, kind.main_input_name
    choices = [{main: (BATCH, *shape)} for shape in shapes.get(main, ())] or [text]
    both = text | {"pixel_values": (BATCH, *image)}  # two towers, as in CLIP
    choices.insert(0 if "return_loss" in takes else len(choices), both)
    reply = {"decoder_input_ids": f"{BATCH},{LENGTH // 2}:int64"}
    fitted = ({k: v for k, v in (choice | reply).items() if k in takes} for choice in choices)
    return list({str(inputs): inputs for inputs in fitted if inputs}.values())


def take_for_users(library):
    root = Path(__import__(library).__file__).parent
    for folder in ("models", "layers"):
        OWNERS.update((str(file), USER) for file in (root / folder).rglob("*.py"))


def checked(name, case):
    """The report for the first inputs that get to the end, or else for the first of them."""
    try:
        factory, choices = case()
    except Exception as error:  # not every architecture has a default configuration
        print(f"skip  {name}: {error!r:.200}", flush=True)
        return None
    reports, reason = [], "no inputs are known for it"
    for inputs in choices:
        args, kwargs = ([inputs["x"]], {}) if "x" in inputs else ([], inputs)
        try:
            reports.append(shapecheck.analyze(factory, *args, kwargs=kwargs, mode="train"))
        except shapecheck.CannotCheckError as error:
            reason = f"{error!r:.200}"
        except Exception:
            print(f"CRASH  {name}: {traceback.format_exc(-3)}", flush=True)
        if reports and not has_error(reports[-1]):
            return reports[-1]
    if not reports:
        print(f"skip  {name}: {reason}", flush=True)
    return next(iter(reports), None)


def has_error(report):
    return any(found.severity == "error" for found in report.findings)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("library", choices=["timm", "transformers"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--as-users", action="store_true")
    parser.add_argument("--sample", action="store_true")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    if options.as_users:
        take_for_users(options.library)
    cases = {"timm": timm_cases, "transformers": transformers_cases}[options.library]
    outcomes, lines = Counter(), {}
    for name, case in cases(options.sample):
        if options.names and name not in options.names:
            continue
        if (report := checked(name, case)) is None:
            outcomes["not checked"] += 1
            continue
        stops = has_error(report)
        outcomes["stopped by an error" if stops else "followed"] += 1
        for found in report.problems[:1] if stops else report.problems:
            where = f"{Path(found.file or '').name}:{found.line}"
            print(f"{found.severity}  {name}  {found.rule}  {where}  {found.message}", flush=True)
            if not stops:
                lines.setdefault(found.rule, set()).add(where)
    print(f"\ntorch {torch.__version__}:", ", ".join(f"{n} {word}" for word, n in outcomes.items()))
    for rule, places in sorted(lines.items()):
        print(f"{rule}: {len(places)} lines")


if __name__ == "__main__":
    main()
