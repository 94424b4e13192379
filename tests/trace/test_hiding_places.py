"""Wherever a model keeps state, it runs after a check as it would have without one."""

import gc
import os
import random
import runpy
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import Runs, runs
from torch import nn

import shapecheck
from shapecheck.trace.isolation import stand_ins

HEAD = """
import array, collections, contextvars, dataclasses, functools, itertools, queue, random
import threading, types, weakref
import numpy as np, torch
from torch import nn
{setup}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.held = {held}

    def forward(self, x):
        y = self.fc(x)
{body}
"""
CLASS = "class Box:\n    n, t = 0, None\n"
SLOTS = "class Box:\n    __slots__ = ('n', 't')\nBOX = Box(); BOX.n = 0\n"
TABLE = "def table(n):\n    return torch.arange(n) + 1.0\n"
STEPS = "def steps():\n    n = 0\n    while True:\n        n += 1\n        yield n\n"

# The module's top level, what the model holds, and the rest of its `forward`.
PLACES = {
    "global number": ("N = 0", None, "global N; N += 1; return y * N"),
    "new global": ("", None, "global T\nif 'T' not in globals(): T = y.detach()\nreturn y + T"),
    "global by string": ("N = 0", None, "globals()['N'] += 1; return y * globals()['N']"),
    "nested containers": ("G = {'a': ([0],)}", None, "G['a'][0][0] += 1; return y * G['a'][0][0]"),
    "set": ("G = set()", None, "G.add(len(G)); return y * len(G)"),
    "counter": ("G = collections.Counter()", None, "G['a'] += 1; return y * G['a']"),
    "order": (
        "G = collections.OrderedDict(a=1, b=2, c=3)",
        None,
        "G.move_to_end(next(iter(G))); return y * next(iter(G.values()))",
    ),
    "bound method": ("G = []; add, size = G.append, G.__len__", None, "add(1); return y * size()"),
    "class of its own": (CLASS, None, "Box.n += 1; return y * Box.n"),
    "class held": (CLASS, "Box", "self.held.n += 1; return y * self.held.n"),
    "inherited": (
        CLASS + "class Sub(Box): pass",
        "Sub()",
        "type(self.held).n += 1; return y * self.held.n",
    ),
    "slots": (SLOTS, None, "BOX.n += 1; return y * BOX.n"),
    "unset slot": (SLOTS, None, "BOX.t = getattr(BOX, 't', 0) + y.detach(); return BOX.t"),
    "deep object": (
        CLASS + "def nest(n):\n    b = Box(); b.t = nest(n - 1) if n else Box(); return b",
        "nest(6)",
        "b = self.held.t.t.t.t.t.t.t; b.n += 1; return y * b.n",
    ),
    "closure": (
        "def make():\n    n = 0\n    def f():\n        nonlocal n; n += 1; return n\n"
        "    return f\nbump = make()",
        None,
        "return y * bump()",
    ),
    "keyword default": (
        "def f(*, c=[]):\n    c.append(1); return len(c)",
        "f",
        "return y * self.held()",
    ),
    "partial": (
        "def f(c):\n    c.append(1); return len(c)\ng = functools.partial(f, [])",
        None,
        "return y * g()",
    ),
    "decorated": (
        "G = []\n@torch.no_grad()\ndef f():\n    G.append(1); return len(G)",
        None,
        "return y * f()",
    ),
    "property": (
        "G = []\nclass P:\n    @property\n    def n(self):\n        G.append(1); return len(G)",
        "P()",
        "return y * self.held.n",
    ),
    "weak dictionary": (
        "G = weakref.WeakKeyDictionary(); KEY = nn.ReLU()",
        None,
        "return y + G.setdefault(KEY, y.detach() * 2)",
    ),
    "thread local": (
        "G = threading.local()",
        None,
        "G.n = getattr(G, 'n', 0) + 1; return y * G.n",
    ),
    "context variable": (
        "G = contextvars.ContextVar('n', default=0)",
        None,
        "G.set(G.get() + 1); return y * G.get()",
    ),
    "attribute of a tensor": ("T = torch.ones(1); T.n = 0", None, "T.n += 1; return y * T.n"),
    "global module": ("M = nn.ReLU(); M.n = 0", None, "M.n += 1; return M(y) * M.n"),
    "global module's mode": ("M = nn.Dropout()", None, "z = M(y); M.eval(); return z"),
    "global optimizer": (
        "W = nn.Parameter(torch.ones(1)); O = torch.optim.SGD([W], 1.0)",
        None,
        "O.param_groups[0]['lr'] /= 2; return y * O.param_groups[0]['lr']",
    ),
    "numpy view": ("A = np.zeros(8); V = A[::2]", None, "V[:] += 1; return y * A.sum()"),
    "bytearray": ("", "bytearray(1)", "self.held[0] += 1; return y * self.held[0]"),
    "array": ("A = array.array('d')", None, "A.append(1); return y * len(A)"),
    "long list": (
        "",
        "[[0] for _ in range(10_001)]",
        "self.held[3][0] += 1; return y * self.held[3][0]",
    ),
    "global generators": (
        "A, B = np.random.default_rng(0), np.random.RandomState(0); C = random.Random(0)",
        None,
        "return y * A.random() * B.rand() * C.random()",
    ),
    "reseeded torch generator": (
        "",
        "torch.Generator().manual_seed(1)",
        "z = torch.rand(4, generator=self.held); self.held.manual_seed(2); return y + z",
    ),
    "imported draws": (
        "from random import gauss; from numpy.random import rand",
        None,
        "return y * gauss(0, 1) * rand()",
    ),
    "bounded cache": (
        "@functools.lru_cache(2)\n" + TABLE + "table(3)",
        None,
        "return y + table(4)",
    ),
    "cached singleton": (
        "@functools.lru_cache(1)\ndef state():\n    return {'n': 0}\nstate()",
        None,
        "state()['n'] += 1; return y * state()['n']",
    ),
    "cached noise": (
        "@functools.lru_cache(2)\ndef noise(n):\n    return torch.rand(n), n\nnoise(1)",
        None,
        "return y + noise(4)[0] + noise(1)[0]",
    ),
    "full cache": (
        "@functools.lru_cache(3)\ndef noise(n):\n    return torch.rand(n)\nnoise(1)",
        None,
        "return y + noise(1) + noise(4) + noise((1, 4))",
    ),
    "queue": ("Q = queue.Queue()", None, "Q.put(y.detach()); return y + Q.queue[0]"),
}
ITERATORS = {
    "count": ("", "itertools.count(1)", "return y * next(self.held)"),
    "cycle": ("G = itertools.cycle([1, 2, 3])", None, "return y * next(G) + next(G)"),
    "exhausted": ("", "iter([2])", "return y * sum(self.held)"),
    "generator": (STEPS + "G = steps(); next(G)", None, "return y * next(G)"),
    "bound next": (STEPS, "steps().__next__", "return y * self.held()"),
    "default": (STEPS + "def f(g=steps()):\n    return next(g)", None, "return y * f()"),
    "tensors": ("", "(torch.rand(4) for _ in range(9))", "return y + next(self.held)"),
}
# No search follows a library's helpers, so only the check for leaks can find these.
LIBRARY = """
import collections, functools, torch
TABLES, LAST, RECENT = {}, None, collections.deque([1])

class Holder:
    shared = own = None
HOLDER = Holder()

@functools.lru_cache(4)
def constant(n):
    return torch.arange(n), torch.ones(n)

@functools.lru_cache(4)
def bounded(n):
    return torch.rand(n), n

@functools.cache
def unbounded(n):
    return torch.rand(n)

FILLED = {0: []}

def keyed(y, tables=TABLES):
    return tables.setdefault(len(y), {"first": y.detach()})["first"]

def rebound(y):
    global LAST
    LAST = y.detach() if LAST is None else LAST + y.detach()
    return LAST

def recent(y):
    RECENT.append(y.detach())
    return sum(RECENT)

def attribute(owner, name, y):
    if getattr(owner, name) is None:
        setattr(owner, name, y.detach())
    return getattr(owner, name)
"""
LEAKS = [
    "sum(library.constant(4))",
    "library.bounded(4)[0]",
    "library.unbounded(4)",
    "library.keyed(y)",
    "library.keyed(self.fc.weight.t())[0]",
    "library.rebound(y)",
    "library.keyed(y, library.FILLED)",
    "library.recent(y)",
    "library.attribute(library.Holder, 'shared', y)",
    "library.attribute(library.HOLDER, 'own', y)",
]


def source_of(setup, held, body):
    return HEAD.format(setup=setup, held=held, body=textwrap.indent(body, " " * 8))


def real_outputs(file, check=None):
    for module in (torch.manual_seed, random.seed, np.random.seed):
        module(0)
    model, x = runpy.run_path(str(file))["Net"](), torch.randn(2, 4)
    if check:
        check(model, x)
    return [model(x).tolist() for _ in range(3)]


def assert_untouched(tmp_path, source, check=runs, reset=lambda: None):
    (file := tmp_path / "model.py").write_text(source)
    wanted = real_outputs(file)
    reset()
    assert real_outputs(file, check) == wanted


@pytest.fixture
def another_thread():
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    yield
    done.set()
    thread.join()


@pytest.fixture
def module_in(tmp_path, monkeypatch):
    """Writes a module. Returns a function that makes its next import a fresh one."""
    names = []

    def write(folder, name, source):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / folder)
        names.append(name)
        return lambda: sys.modules.pop(name, None)

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("place", PLACES)
def test_state_is_put_back(tmp_path, place):
    assert_untouched(tmp_path, source_of(*PLACES[place]))


@pytest.mark.parametrize("place", ["imported draws", "queue"])
def test_state_is_put_back_beside_another_thread(tmp_path, another_thread, place):
    assert_untouched(tmp_path, source_of(*PLACES[place]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="looking ahead needs fork")
@pytest.mark.parametrize("place", ITERATORS)
def test_an_iterator_is_not_advanced(tmp_path, place):
    assert_untouched(tmp_path, source_of(*ITERATORS[place]))


def test_without_fork_an_iterator_is_refused_and_left_alone(monkeypatch):
    monkeypatch.delattr(os, "fork", raising=False)
    model = Runs(lambda m, x: x * next(m.steps), steps=iter(range(5)))
    with pytest.raises(shapecheck.CannotCheckError, match="draws from a range_iterator"):
        shapecheck.analyze(model, (2,))
    assert next(model.steps) == 0


def test_an_iterator_over_a_file_is_refused_and_left_alone(tmp_path):
    (tmp_path / "rates").write_text("1\n2\n")
    with (tmp_path / "rates").open() as lines:
        model = Runs(lambda m, x: x * next(m.rates), rates=map(float, lines))
        with pytest.raises(shapecheck.CannotCheckError, match="draws from a map"):
            shapecheck.analyze(model, (2,))
        assert list(model.rates) == [1, 2]


@pytest.mark.parametrize("where", ["import helpers", ""], ids=["at the top", "in forward"])
def test_state_in_another_file_is_put_back(tmp_path, module_in, where):
    reset = module_in("project", "helpers", "N = 0\ndef bump():\n    global N\n    N += 1\n")
    body = "import helpers; helpers.bump(); return y * helpers.N"
    assert_untouched(tmp_path, source_of(where, None, body), reset=reset)


def test_what_a_late_import_registers_stays(tmp_path, module_in):
    forget_registry = module_in("project", "registry", "GAINS = {}")
    forget_plugin = module_in("project", "plugin", "import registry; registry.GAINS['a'] = 2")
    source = source_of("import registry", None, "import plugin; return y * registry.GAINS['a']")
    assert_untouched(tmp_path, source, reset=lambda: (forget_registry(), forget_plugin()))


@pytest.mark.parametrize(
    ("where", "call"),
    [*(("import library", call) for call in LEAKS), ("", LEAKS[1]), ("", LEAKS[5])],
)
def test_no_tensor_is_left_in_a_library(tmp_path, module_in, where, call):
    reset = module_in("site-packages", "library", LIBRARY)
    assert_untouched(
        tmp_path, source_of(where, None, f"import library; return y + {call}"), reset=reset
    )


@pytest.mark.parametrize("ending", ["y.view(7)", "exit()", "__import__('gc').collect()"])
def test_no_tensor_is_left_however_the_run_ends(tmp_path, module_in, ending):
    def check(model, x):
        model.held = True
        try:
            shapecheck.analyze(model, x)
        except shapecheck.CannotCheckError:
            assert ending == "exit()"
        model.held = False

    reset = module_in("site-packages", "library", LIBRARY)
    body = (
        f"y = y + library.unbounded(4) + library.constant(4)[1]\nif self.held: {ending}\nreturn y"
    )
    assert_untouched(tmp_path, source_of("import library", False, body), check, reset)


@pytest.mark.parametrize("width", [4, 5], ids=["passing", "failing"])
def test_tensors_that_only_the_run_holds_need_no_search_of_the_heap(monkeypatch, width):
    def forward(m, x):
        m.kept = [(hidden := m.first(x).relu()), {"view": hidden[0]}]
        return m.second(hidden * hidden)

    monkeypatch.setattr(gc, "get_referrers", None)
    model = Runs(forward, first=nn.Linear(4, 4), second=nn.Linear(width, 2))
    assert shapecheck.analyze(model, (3, 4)).complete


def test_an_array_too_large_to_copy_is_never_written(monkeypatch):
    def forward(m, x):
        m.bank[0] += 1
        return x

    monkeypatch.setattr(stand_ins, "MAX_ARRAY_BYTES", 8)
    model = Runs(forward, bank=np.zeros(4))
    with pytest.raises(shapecheck.CannotCheckError, match="too large to put back"):
        shapecheck.analyze(model, (2,))
    assert model.bank.flags.writeable and not model.bank.any()


def test_the_loss_and_the_batch_are_left_alone():
    class Batch:
        __slots__ = ("notes", "x")

    def forward(m, batch, seen):
        batch.notes.append(1)
        batch.x = m.fc(batch.x.mul_(2))
        seen["ids"][0] = 7
        return batch.x

    def loss(output, *, history=[]):  # noqa: B006
        history.append(output)
        loss.calls += 1
        return output.sum()

    loss.calls, batch, seen = 0, Batch(), {"ids": np.zeros(2)}
    batch.x, batch.notes = (x := torch.ones(2, 4)), []
    runs(Runs(forward, fc=nn.Linear(4, 2)), batch, seen, loss=loss)
    assert batch.x is x and x.eq(1).all() and not batch.notes and not seen["ids"].any()
    assert (loss.calls, loss.__kwdefaults__) == (0, {"history": []})


def test_torchs_settings_are_put_back(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # other tests may leave some
    backends = torch.backends

    def settings():
        return (
            backends.cuda.matmul.allow_tf32,
            backends.cudnn.allow_tf32,
            backends.cudnn.deterministic,
            backends.mkldnn.matmul.fp32_precision,
            backends.cuda.flash_sdp_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.is_grad_enabled(),
            torch.get_default_device(),
            torch.get_rng_state().tolist(),
            nn.ReLU()(torch.ones(1)).item(),
        )

    def forward(m, x):
        backends.cuda.matmul.allow_tf32 = backends.cudnn.deterministic = True
        backends.cudnn.allow_tf32 = False
        backends.cuda.enable_flash_sdp(False)
        torch.set_deterministic_debug_mode("error")
        torch.set_autocast_enabled("cpu", True)
        torch.set_grad_enabled(False)
        torch.set_default_device("meta")
        torch.default_generator.manual_seed(5)
        nn.modules.module.register_module_forward_hook(lambda _, __, y: y * 2)
        return x

    # After this pair, torch refuses to say what the precision is.
    torch.set_float32_matmul_precision("high")
    backends.cuda.matmul.allow_tf32 = False
    before = settings()
    runs(Runs(forward), (2,))
    after = settings()
    torch.set_float32_matmul_precision("highest")
    assert after == before


def test_tf32_is_put_back_where_its_older_and_newer_switches_disagree():
    def forward(m, x):
        torch.set_float32_matmul_precision("high")
        return x

    torch.set_float32_matmul_precision("high")
    torch.backends.cuda.matmul.allow_tf32 = False
    try:
        runs(Runs(forward), (2,))
        assert not torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_another_threads_draws_go_on_undisturbed():
    asked, answered, draws = threading.Event(), threading.Event(), []

    def draw():
        asked.wait(5)
        draws.append((random.random(), np.random.rand()))
        answered.set()

    def forward(m, x):
        asked.set()
        answered.wait(5)
        return x * random.random() * np.random.rand()

    random.seed(7)
    np.random.seed(7)
    (thread := threading.Thread(target=draw)).start()
    assert "draws random numbers" in runs(Runs(forward), (2,)).assumptions[0]
    thread.join()
    draws.append((random.random(), np.random.rand()))
    pythons, numpys = random.Random(7), np.random.RandomState(7)
    assert draws == [(pythons.random(), numpys.rand()) for _ in range(2)]


def test_building_a_class_leaves_nothing_behind(tmp_path, module_in):
    module_in("site-packages", "library", LIBRARY)
    setup = "import library\nBUILT = []\n@functools.cache\n" + TABLE
    held = "BUILT.append(torch.ones(4)) or table(4) + library.constant(4)[1] + library.unbounded(4)"
    (file := tmp_path / "model.py").write_text(source_of(setup, held, "return y + BUILT[0]"))
    names = runpy.run_path(str(file))
    runs(names["Net"], (2, 4))
    assert not names["BUILT"] and not names["Net"]().held.is_meta


def test_building_makes_no_search_of_the_heap(monkeypatch):
    monkeypatch.setattr(gc, "get_referrers", None)
    runs(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.utils.spectral_norm(nn.Linear(4, 4))), (2, 4))


# Each wraps an object in another, and says how to get it back.
HOLDERS = [
    ("[{}]", "{}[0]"),
    ("({}, 1)", "{}[0]"),
    ("dict(key={})", "{}['key']"),
    ("collections.deque([{}])", "{}[0]"),
    ("collections.defaultdict(int, key={})", "{}['key']"),
    ("collections.namedtuple('Pair', 'it')({})", "{}.it"),
    ("dataclasses.make_dataclass('Box', ['it'], slots=True)({})", "{}.it"),
    ("type('Box', (), dict(it={}))", "{}.it"),
    ("type('Box', (), dict(it={}))()", "{}.it"),
    ("(lambda it: lambda: it)({})", "{}()"),
    ("(lambda it={}: it)", "{}()"),
    ("functools.partial(lambda it: it, {})", "{}()"),
    ("types.SimpleNamespace(it={})", "{}.it"),
    ("types.MappingProxyType(dict(key={}))", "{}['key']"),
    ("[{}].__getitem__", "{}(0)"),
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(HOLDERS), max_size=5), st.booleans())
def test_state_is_put_back_however_it_is_nested(tmp_path_factory, holders, is_global):
    made, taken = "[]", "HELD" if is_global else "self.held"
    for (wrap, _), (_, unwrap) in zip(holders, reversed(holders), strict=True):
        made, taken = wrap.format(made), unwrap.format(taken)
    body = f"seen = {taken}; seen.append(len(seen) + 1); return y * seen[-1]"
    source = source_of(f"HELD = {made}", None, body) if is_global else source_of("", made, body)
    assert_untouched(tmp_path_factory.mktemp("nested"), source)
