"""Scripts as people write them give their model, with their data or without it."""

import json
import logging
import textwrap

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shapecheck import load
from shapecheck.errors import CannotCheckError

HEADER = """\
import argparse, json, os, sys
import torch
from torch import nn

def data():
    open("data.csv").close()
    return [(torch.zeros(2, 4), torch.zeros(2, 1))]

class Net(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.body = nn.Linear(4, width)
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.body(x))

def train(model, batches):
    model.train()
    for x, y in batches:
        (model(x) - y).sum().backward()
    return model

"""

# Each script leaves in `model` a Net whose body has 7 outputs.
SCRIPTS = {
    "changed by a library's call in place": """
        import functools
        model = Net()
        functools.partial(lambda model, inplace: setattr(model, "body", nn.Linear(4, 7)))(
            model, inplace=True
        )
    """,
    "changed through the dict that holds it": """
        models = {"best": Net()}
        model = models["best"]
        models["best"].body = nn.Linear(4, 7)
    """,
    "with a helper that marks its run": """
        import pathlib
        def settings():
            pathlib.Path("started").touch()
            return 7
        model = Net(settings())
    """,
    "written for torchrun": """
        torch.distributed.init_process_group("nccl")
        rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(rank)
        width = 6 + torch.distributed.get_world_size() + ("RANK" in os.environ)
        model = nn.parallel.DistributedDataParallel(Net(width).to(rank), device_ids=[rank]).module
    """,
    "trained by assignment": """
        model = Net(7)
        model = train(model, data())
        model, history = train(model, data()), []
    """,
    "trained by a method": """
        class Fitted(Net):
            def learn_from(self, batches):
                self.history = []
                train(self, batches)
            def draw(self, batches):
                print(self(batches))
        model = Fitted(7)
        model.learn_from(data())
        model.draw(data())
    """,
    "trained by a library": """
        import absent_trainer
        model = Net(7)
        absent_trainer.watch(model)
        trainer = absent_trainer.Trainer(model, data())
        trainer.fit(model)
        trainer.train()
        model.save_pretrained("out")
        model.fit(data(), epochs=3)
    """,
    "evaluated in a loop": """
        model = Net(7)
        for x, y in data():
            model.eval()
            model.state = None
            out = model(x)
    """,
    "evaluated by a helper": """
        def accuracy(net, batches):
            net.eval()
            net.hits = 0
            for x, y in batches:
                net.hits += net(x) == y
        model = Net(7)
        print(accuracy(model, data()))
        score = accuracy(model, data())
    """,
    "a name reused for data": """
        size = 7
        model = Net(size)
        size = len(data())
    """,
    "a global reused for data": """
        size = 7
        def make():
            return Net(size)
        model = make()
        size = len(data())
    """,
    "changed by a helper": """
        def widen(net, width):
            net.body = nn.Linear(4, width)
        model = Net()
        widen(model, width=7)
    """,
    "changed by a recursive helper": """
        def swap(parent):
            for name, child in parent.named_children():
                if name == "body":
                    setattr(parent, name, nn.Linear(4, 7))
                swap(child)
        model = Net()
        swap(model)
    """,
    "changed through an alias": """
        model = Net()
        same = model
        same.body = nn.Linear(4, 7)
    """,
    "changed through a part": """
        part = nn.Sequential()
        model = nn.Sequential(part)
        part.add_module("body", nn.Linear(4, 7))
    """,
    "changed by its own method": """
        class Growing(Net):
            def grow(self):
                self.body = nn.Linear(4, 7)
        model = Growing()
        model.grow()
    """,
    "built in a loop with a carried size": """
        layers, n = [], 4
        for width in (7, 0, 2, 9):
            if width == 0:
                continue
            if width == 9:
                break
            print(data())
            layers += [nn.Linear(n, width)]
            n = width
        assert len(data())
        model = nn.Sequential(*layers) if len(layers) == 2 and n == 2 else None
    """,
    "built under the main guard": """
        class Wide(Net):
            def __init__(self):
                super().__init__(args.width)
        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            parser.add_argument("data")
            parser.add_argument("--out", required=True)
            group = parser.add_argument_group("model")
            group.add_argument("--width", type=int, default=7)
            args = parser.parse_args()
            batches = data()
            model = Wide()
            train(model, batches)
    """,
    "built for each fold": """
        for fold in range(10**9):
            batches = data()
            model = Net()
            model.body = nn.Linear(4, 7)
            for x, y in batches:
                model(x).sum().backward()
    """,
    "built inside a with and an if": """
        def make():
            return Net(width)
        with torch.no_grad():
            if sys.version_info > (3,):
                width = 7
                batches = data()
                model = make()
            else:
                sys.exit("too old")
    """,
    "arguments that gain fields from data": """
        parser = argparse.ArgumentParser()
        parser.add_argument("--width", type=int, default=6)
        args = parser.parse_args()
        args.steps = len(data())
        args.width = int(args.width + 1)
        model = Net(args.width)
    """,
    "a settings function that writes": """
        import logging, pathlib
        def get_settings():
            parser = argparse.ArgumentParser()
            parser.add_argument("--out", required=True)
            args = parser.parse_args()
            os.makedirs(os.path.join("runs", args.out))
            pathlib.Path("log.txt").write_text("started")
            logging.FileHandler("train.log").close()
            with open("args.json", "w") as file:
                json.dump({}, file)
            torch.save({}, "args.pt")
            return {"width": 7}
        model = Net(get_settings()["width"])
    """,
    "a required argument in the paths of any system": """
        import ntpath, posixpath
        def get_settings():
            parser = argparse.ArgumentParser()
            parser.add_argument("--out", required=True)
            args = parser.parse_args()
            for path in (ntpath, posixpath):
                args.logs = path.join(args.out, "logs"), path.join("runs", args.out)
                args.home = path.abspath(path.expanduser(args.out))
            return {"width": 7}
        model = Net(get_settings()["width"])
    """,
    "set by a global statement": """
        width = 1
        def setup():
            global width
            width = 7
        setup()
        model = Net(width)
    """,
    "an optional import": """
        try:
            import absent_kernels
            FAST = True
        except ImportError:
            FAST = False
        model = Net(3 if FAST else 7)
    """,
    "a registry": """
        MODELS = {}
        def register(name):
            def add(cls):
                MODELS[name] = cls
                return cls
            return add
        @register("wide")
        def wide():
            return Net(7)
        model = MODELS["wide"]()
    """,
    "a subclass registry": """
        class Base(Net):
            kinds = {}
            def __init_subclass__(cls):
                Base.kinds[cls.__name__] = cls
        class Wide(Base): ...
        model = Base.kinds["Wide"](7)
    """,
    "looked up by name": """
        model = globals()["N" + "et"](eval("3 + 4"))
    """,
    "data in methods that are never called": """
        import absent_plots
        batches = data()
        class Lit(Net):
            def train_dataloader(self):
                return absent_plots.show(batches)
        model = Lit(7)
    """,
    "a comprehension variable named like data": """
        x = data()
        model = Net(sum([x for x in (3, 4)]))
    """,
    "a checkpoint that is absent": """
        def make():
            net = Net(7)
            saved = torch.load("absent.pt", map_location="cpu")["model"]
            saved.pop("head.bias")
            missing, _ = net.load_state_dict({k[7:]: v for k, v in saved.items()}, strict=False)
            return net
        model = make()
        model.load_state_dict(torch.load(sys.argv[1]))
    """,
    "measured before it is changed": """
        sizes = [1] * 7
        depth = len(sizes)
        sizes.append(1)
        def make(more):
            return Net(depth)
        model = make(sizes)
    """,
    "saved and read back": """
        model = Net(7)
        torch.save(model, "whole.pt")
        model = torch.load("whole.pt", weights_only=False)
    """,
    "readied for training by a library": """
        prepare = lambda *objects: objects
        model, batches = Net(7), None
        batches = data()
        model, batches = prepare(model, batches)
    """,
    "built inside main": """
        def main(width):
            global extra
            extra = 1
            batches = data()
            model = make(width)
            train(model, batches)
        def make(width):
            return Net(width + extra)
        if __name__ == "__main__":
            main(6)
    """,
    "a settings class that gains fields from data": """
        class Settings:
            width = 7
        Settings.steps = len(data())
        model = Net(Settings.width)
    """,
    "filled with values from data": """
        model = Net(7)
        model.body.weight.data.copy_(data())
        model.body.weight.data[0] = data()
    """,
    "kept in a list": """
        model = Net(7)
        results = [model]
        results.append(data())
    """,
    "trained by a library's functions": """
        from absent_engine import train_model, run_epoch
        model = Net(7)
        for epoch in range(10**9):
            model.train()
            run_epoch(model, data())
            model.eval()
        train_model(model, data())
    """,
    "grown while it is tried out": """
        model = nn.Sequential()
        for width in (7, 2):
            model.append(nn.Linear(model(torch.zeros(1, 4)).shape[1], width))
    """,
    "deleted after use": """
        width = 7
        model = Net(width)
        del width
    """,
}

PROJECTS = {
    "a sibling that is a script": {
        "main.py": "from other import Net, WIDTH, batches\nmodel = Net(WIDTH)",
        "other.py": HEADER + "WIDTH = int('7')\nbatches = data()\ntrain(Net(), batches)",
    },
    "stars": {
        "main.py": "WIDTH = 1\nfrom other import *\nmodel = Net(WIDTH)\nmodel.act = ReLU()",
        "other.py": HEADER + "from torch.nn import *\nfrom more import *\nbatches = data()",
        "more.py": "import math\n__all__ = ['WIDTH']\nWIDTH = math.ceil(6.5)",
    },
    "a settings module that is changed": {
        "main.py": "import settings\nfrom other import make\nsettings.WIDTH = 7\nmodel = make()",
        "other.py": HEADER + "import settings\ndef make(): return Net(settings.WIDTH)",
        "settings.py": "WIDTH = 1",
    },
    "a settings file": {
        "main.py": HEADER + "with open('c.json') as f:\n  c = json.load(f)\nmodel = Net(c['w'])",
        "c.json": json.dumps({"w": 7}),
    },
    "a registry across files": {
        "main.py": "from zoo import MODELS\nmodel = MODELS.get('wide')()",
        "zoo/__init__.py": "from .registry import MODELS\nfrom . import wide",
        "zoo/registry.py": "class R(dict):\n  def add(self, f): self[f.__name__] = f\nMODELS = R()",
        "zoo/wide.py": HEADER
        + "from zoo.registry import MODELS\n@MODELS.add\ndef wide(): return Net(7)",
    },
    "a package's dict": {
        "main.py": "import zoo\nmodel = zoo.__dict__['Net'](7)",
        "zoo/__init__.py": "from .nets import *",
        "zoo/nets.py": HEADER,
    },
    "helpers in a sibling": {
        "main.py": "import other\nmodel = other.Net()\nother.tweak(model)\n"
        "other.train(model, other.data())",
        "other.py": HEADER + "def tweak(net):\n  net.body = nn.Linear(4, 7)",
    },
    "a folder put on the path": {
        "main.py": "import os, sys\nsys.path.append(os.path.join(os.path.dirname(__file__), 'lib'))"
        "\nfrom other import *\nmodel = Net(WIDTH)",
        "lib/other.py": HEADER + "WIDTH = round(7.0)\ndata()",
    },
    "an optional sibling": {
        "main.py": HEADER + "try:\n  from fused import make\nexcept ImportError:\n"
        "  def make(): return Net(7)\nmodel = make()",
        "fused.py": "import absent_kernels\ndef make(): return absent_kernels.Net()",
    },
    "libraries that come with a star": {
        "main.py": "from other import *\ntorch.cuda.set_device(len(data()))\n"
        "model = torch.nn.Linear(4, 7)",
        "other.py": HEADER,
    },
    "a loader imported by name": {
        "main.py": HEADER + "from torch import load\n"
        "def make():\n  load('absent.pt')\n  return Net(7)\nmodel = make()",
    },
    "shared settings that gain fields from data": {
        "main.py": HEADER + "import settings\nsettings.steps = len(data())\n"
        "model = Net(settings.WIDTH)",
        "settings.py": "WIDTH = 7",
    },
    "a sibling's data that is only measured": {
        "main.py": "from other import Net, batches\nSTEPS = len(batches)\nmodel = Net(7)",
        "other.py": HEADER + "batches = data()",
    },
    "a circular import": {
        "main.py": "from a import make\nmodel = make()",
        "a.py": HEADER + "SEVEN = abs(-7)\nimport b\ndef make(): return Net(b.WIDTH)",
        "b.py": "import a\nWIDTH = a.SEVEN",
    },
    "a broken sibling that is not needed": {
        "main.py": HEADER + "from plots import draw\nmodel = Net(7)\ndraw(model)",
        "plots.py": "def draw(:",
    },
}


@pytest.fixture(params=["with data", "without data"])
def folder(request, tmp_path):
    if request.param == "with data":
        (tmp_path / "data.csv").touch()
    return tmp_path


def check(files, folder):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    before = set(folder.rglob("*"))
    with load.opened("main.py:model", folder) as loaded:
        first = next(loaded.model.parameters())
    assert (first.shape, first.is_meta) == ((7, 4), True)
    assert set(folder.rglob("*")) == before


@pytest.mark.parametrize("name", SCRIPTS)
def test_script(name, folder):
    check({"main.py": HEADER + textwrap.dedent(SCRIPTS[name])}, folder)


@pytest.mark.parametrize("name", PROJECTS)
def test_project(name, folder):
    check(PROJECTS[name], folder)


@pytest.mark.parametrize(
    "freeze",
    [
        "for p in model.body.parameters():\n  p.requires_grad = False",
        "for name, p in model.named_parameters():\n  if 'body' in name: p.requires_grad_(False)",
        "for part in list(model.children())[:-1]:\n  for p in part.parameters(): p.detach_()",
        "model.body.requires_grad_(False)",
        "[p.requires_grad_(False) for p in model.body.parameters()]",
        "def freeze(*parts):\n  for part in parts: part.requires_grad_(False)\nfreeze(model.body)",
    ],
)
def test_freezing_counts(freeze, tmp_path):
    (tmp_path / "main.py").write_text(f"{HEADER}model = Net()\n{freeze}")
    with load.opened("main.py:model", tmp_path) as loaded:
        assert [p.requires_grad for p in loaded.model.parameters()] == [False, False, True, True]


def test_a_class_is_as_an_import_would_give_it(tmp_path):
    (tmp_path / "main.py").write_text(
        f"{HEADER}A = 3\ndef make(): return Net(A + B)\n"
        "B = 4\nif __name__ == '__main__':\n  A = 100"
    )
    with load.opened("main.py:make", tmp_path) as loaded:
        assert loaded.model.body.out_features == 7


names = st.sampled_from("abc")
values = st.one_of(
    st.integers(1, 5).map(str),
    names,
    st.sampled_from(["len(xs)", "sum(xs)", "f()", "box.v", "abs(-2)"]),
)
simple = st.one_of(
    st.builds("{} = {} + {}".format, names, values, values),
    st.builds("{} += {}".format, names, values),
    st.builds("xs.append({})".format, values),
    st.builds("xs = [{}]".format, values),
    st.builds("box.v = {}".format, values),
    st.just("grow(xs)"),
)
statements = st.one_of(
    simple,
    st.builds("if {} % 2:\n  {}\nelse:\n  {}".format, values, simple, simple),
    st.builds("for {} in range(2):\n  {}\n  {}".format, names, simple, simple),
)
PRELUDE = """\
from types import SimpleNamespace
a = b = c = 1
xs = []
box = SimpleNamespace(v=1)
def f(): return a + len(xs)
def grow(items): items.append(b)
"""


@settings(derandomize=True, max_examples=60, suppress_health_check=list(HealthCheck), deadline=None)
@given(st.lists(statements, max_size=8), st.permutations(["a", "b", "c", "xs", "box"]))
def test_names_have_the_values_of_a_whole_run(tmp_path, body, order):
    program = PRELUDE + "\n".join(body)
    exec(program, whole := {})
    (tmp_path / "other.py").write_text(program)
    (tmp_path / "main.py").write_text("import other")
    with load.opened_object("main.py:other", tmp_path) as module:
        assert [getattr(module, name) for name in order] == [whole[name] for name in order]


def test_a_scripted_function_finds_its_globals(tmp_path):
    (tmp_path / "main.py").write_text(
        "import math, torch\n@torch.jit.script\ndef act(x):\n  return torch.tanh(x) * math.pi"
    )
    with load.opened_object("main.py:act", tmp_path) as act:
        assert act(torch.zeros(1)) == 0


def test_custom_operators_are_defined(tmp_path):
    (tmp_path / "main.py").write_text(
        "import torch\nlibrary = torch.library.Library('loading', 'DEF')\n"
        "library.define('twice(Tensor x) -> Tensor')\nfound = torch.ops.loading.twice"
    )
    with load.opened_object("main.py:found", tmp_path) as found:
        assert found.overloads() == ["default"]


def test_a_key_error_behind_a_global_is_not_shown_as_a_missing_name(tmp_path):
    source = "from torch import nn\nwidth = dict()['width']\nmake = lambda: nn.Linear(width, 1)\n"
    (tmp_path / "keyed.py").write_text(source)
    refused = pytest.raises(CannotCheckError, match=r"KeyError: 'width'\n.*keyed.py:2")
    with refused, load.opened("keyed.py:make", tmp_path):
        pass


def test_a_scripts_logging_setup_ends_with_the_check(tmp_path):
    script = """
        import logging
        def settings():
            logging.root.addHandler(logging.FileHandler("run.log"))
            logging.root.setLevel(1)
            return 7
        model = Net(settings())
    """
    before = list(logging.root.handlers), logging.root.level
    check({"main.py": HEADER + textwrap.dedent(script)}, tmp_path)
    assert (logging.root.handlers, logging.root.level) == before


def test_a_bare_expression_is_told_where_it_goes():
    refused = pytest.raises(CannotCheckError, match=r"torch:nn.Linear\(4, 4\)")
    with refused, load.opened("nn.Linear(4, 4)"):
        pass


@pytest.mark.parametrize(
    "change",
    [
        "model.head.register_forward_hook(lambda layer, x, y: y.repeat(1, 3))",
        "handle = model.head.register_forward_hook(lambda layer, x, y: y.repeat(1, 3))",
        "handle = model.head.register_forward_hook(lambda layer, x, y: y.sum()); handle.remove()",
        "Net.forward = lambda self, x: self.body(x)",
    ],
)
def test_later_changes_to_what_the_model_computes_count(change, tmp_path):
    source, whole_run = f"{HEADER}model = Net()\n{change}\n", {}
    (tmp_path / "main.py").write_text(source)
    exec(source, whole_run)
    with load.opened("main.py:model", tmp_path) as loaded:
        output = loaded.model(torch.zeros(2, 4, device="meta"))
    assert output.shape == whole_run["model"](torch.zeros(2, 4)).shape
