"""`script.py:model` is the object that a real run gives, or the report says why not."""

import random
import sys
import textwrap
from pathlib import PurePath

import pytest
import torch

from shapecheck import load
from shapecheck.errors import CannotCheckError

HEADER = """\
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.body, self.head = nn.Linear(4, width), nn.Linear(width, 1)
    def forward(self, x):
        return self.head(self.body(x))
def step(net):
    net(torch.ones(2, 4)).sum().backward()
"""


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def opened(code, name="model", args=()):
        (tmp_path / "s.py").write_text(HEADER + textwrap.dedent(code))
        with load.opened(f"s.py:{name}", args=args) as loaded:
            return loaded

    return opened


def facts(model):
    return [(name, w.shape, w.dtype, w.requires_grad) for name, w in model.named_parameters()]


@pytest.mark.parametrize(
    "change",
    [
        "d = dict(m=model)\nd['m'].head = nn.Linear(3, 9)",
        "parts = dict(model.named_modules())\nparts['body'].requires_grad_(False)",
        "for swap in [lambda m: setattr(m, 'head', nn.Identity())]: swap(model)",
        "def swap():\n  global model\n  model = nn.Sequential(model)\nprint(swap())",
        "if __name__ == '__main__': model = Net(8)",
        "nn.utils.parametrizations.weight_norm(model.head)",
        "first = model.body\nfirst.half()",
        "model.head.weight.data = torch.zeros(5, 3)",
        "exec('model = Net(6)')",
        "open('n', 'w').write('5')\nmodel = Net(int(open('n').read()))",
        "labels = torch.arange(10**6) % 5\nmodel = Net(len(labels.unique()))",
    ],
)
def test_any_change_counts(opened, change):
    model = opened(f"model = Net()\n{change}").model
    exec(f"{HEADER}model = Net()\n{change}", real := {"__name__": "__main__"})
    assert facts(model) == facts(real["model"])


WIDTH_IS_7 = {
    "at its first backward": "model = Net(7)\nstep(model)\nmodel.body = nn.Linear(4, 2)",
    "past another's training": """
        model, teacher = Net(), Net()
        while True:
            step(teacher)
        model.body = nn.Linear(4, 7)
    """,
    "past endless inference": "model = Net(7)\nwhile True: model(torch.ones(4))",
    "not a helper's variable": """
        def pretrain():
            model = Net()
            step(model)
        pretrain()
        model = Net(7)
    """,
    "trained before it is returned": """
        def main():
            model = Net(7)
            step(model)
            return model
        model = main()
    """,
    "the outermost variable": """
        def make(width):
            model = Net(width)
            return model
        def main():
            model, average = make(7), make(2)
        main()
    """,
    "an attribute": """
        class Trainer:
            def fit(self):
                self.model = Net(7)
                step(self.model)
        Trainer().fit()
    """,
    "an attribute, without data": """
        class Trainer:
            def fit(self):
                self.model = Net(7)
                for batch in open("absent.csv"):
                    step(self.model)
        Trainer().fit()
    """,
    "in a spawned worker": """
        def worker(rank):
            torch.distributed.init_process_group("nccl")
            model = Net(7)
            wrapped = nn.parallel.DistributedDataParallel(model)
            for x in torch.utils.data.DataLoader(torch.ones(8, 4), num_workers=2, pin_memory=True):
                step(wrapped)
            model.body = None
        torch.multiprocessing.spawn(worker, nprocs=8)
    """,
    "past a check for its data": "import sys\nsys.exit('no data')\nmodel = Net(7)",
    "at its exit": "import sys\nmodel = Net(7)\nsys.exit(0)\nmodel = Net()",
}


@pytest.mark.parametrize("name", WIDTH_IS_7)
def test_which_object_is_taken(opened, name):
    assert opened(WIDTH_IS_7[name]).model.body.out_features == 7


def test_what_is_passed_over_is_listed(opened):
    (assumption,) = opened("import absent\nmodel = Net()\nabsent.watch(model)").assumptions
    assert assumption == (
        "s.py:11 was passed over, and so was what depends on it (s.py:13): "
        "ModuleNotFoundError: No module named 'absent'"
    )


def test_a_later_model_of_the_same_name_is_mentioned(opened):
    (assumption,) = opened("model = Net()\nstep(model)\nmodel = Net(9)").assumptions
    assert "line 13 makes another" in assumption


@pytest.mark.parametrize(
    "code",
    [
        "model = Net(n)",
        "model = Net()\nmodel.head = nn.Linear(3, n + 1)",
        "model = Net()\nsame = model\nif n: same.head = nn.Linear(3, 2)",
        "model = nn.Sequential(Net())\nmodel[0] = Net(n)",
        "model = Net()\nmodel = nn.Sequential(model, nn.Linear(1, n))",
        "sizes = [3]\nsizes.append(n + 1)\nmodel = Net(sizes[-1])",
        "sizes = {'width': 3}\nsizes['width'] = n + 1\nmodel = Net(**sizes)",
        "class Sizes: width = 3\nSizes.width = n + 1\nmodel = Net(Sizes.width)",
    ],
)
def test_a_model_that_depends_on_what_failed_is_refused(opened, code):
    with pytest.raises(CannotCheckError, match=r"FileNotFoundError.*\n  --> s.py:11.*\n  via"):
        opened(f"n = len(open('absent.csv').read())\n{code}")


def test_arguments_reach_the_file(opened):
    code = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--width", type=int, default=1)
        model = Net(parser.parse_args().width)
    """
    assert opened(code, args=["--width", "7"]).model.body.out_features == 7
    with pytest.raises(CannotCheckError, match="unrecognized arguments: --depth"):
        opened(code, args=["--depth", "7"])


def test_a_class_does_not_wait_for_what_it_does_not_need(opened, capsys):
    code = """
        import absent as plots
        data = print("read")
        SIZES = [1]
        first = SIZES.pop()
        class Wide(Net):
            def __init__(self):
                super().__init__(WIDTH + len(SIZES))
        WIDTH = 7
        net = Wide()
        print("trained")
    """
    loaded = opened(code, "Wide")
    assert (loaded.model.body.out_features, loaded.assumptions) == (7, [])
    assert not capsys.readouterr().out


def test_every_model_that_needs_no_arguments(tmp_path):
    code = (
        "class Block(nn.Linear): ...\ndef wide(): return Net(9)\ndef rate(): return 1\nnet = Net()"
    )
    (tmp_path / "s.py").write_text(HEADER + code)
    assert load.buildable_models("s.py", tmp_path) == ["Net", "wide", "net"]


def test_a_file_that_python_cannot_decode(tmp_path):
    (tmp_path / "s.py").write_bytes(f"{HEADER}# 分类头\n".encode("gbk"))
    with pytest.raises(CannotCheckError, match="save it as UTF-8"), load.opened("s.py", tmp_path):
        pass


def test_paths_may_import_as_they_are_made(opened, tmp_path, monkeypatch):
    """They do on Python 3.12.3, which once sent an import hook round in circles."""
    new = PurePath.__new__
    importing = lambda *args, **kwargs: __import__("ntpath") and new(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr(PurePath, "__new__", importing)
    (tmp_path / "sibling.py").write_text("import colorsys\nWIDTH = 7")
    assert opened("from sibling import WIDTH\nmodel = Net(WIDTH)").model.body.out_features == 7


def test_the_callers_streams_and_generators_are_left_alone(opened):
    def state():
        return (
            sys.stdout,
            random.getstate(),
            torch.get_rng_state().tolist(),
            torch.is_grad_enabled(),
        )

    before = state()
    opened("""
        import io, random, sys
        sys.stdout = io.StringIO()
        random.seed(1), torch.manual_seed(1), torch.randn(3), torch.set_grad_enabled(False)
        model = Net()
    """)
    assert state() == before


@pytest.mark.parametrize(
    "change",
    [
        "setattr(Net, 'width', 7)",
        "def patch(): Net.width = 7\ndone = patch()",
        "def main():\n  global WIDTH\n  WIDTH = 7\nif __name__ == '__main__': main()",
    ],
)
def test_a_class_gets_the_changes_that_are_made_before_its_use(opened, change):
    width = "WIDTH" if "WIDTH" in change else "getattr(Net, 'width', 1)"
    code = f"def make(): return Net({width})\n{change}"
    assert opened(code, "make").model.body.out_features == 7


def test_a_tracker_does_nothing_but_hold_the_settings(opened):
    code = "import wandb\nwandb.init(config={'width': 7})\nmodel = Net(wandb.config.width)"
    assert opened(code).model.body.out_features == 7
    assert "wandb" not in sys.modules


def test_a_size_that_rests_on_unknown_values_is_an_assumption(opened):
    code = "kept = int((Net().body.weight > 0).sum())\nmodel = Net(kept + 1)"
    assert "s.py:11" in opened(code).assumptions[0]
