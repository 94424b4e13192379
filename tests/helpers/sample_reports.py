"""Reports made without torch, whose figures add up as a real one's do."""

from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

from hypothesis import strategies as st

from shapecheck.report import FlowNode, FlowTensor, Layer, Memory, Moment, Report, TensorSpec

SPEC = TensorSpec((32, 64, 56, 56), "float32")


class Module(NamedTuple):
    name: str
    type: str = "Linear"
    params: int = 0
    macs: int = 0
    children: tuple = ()
    marks: tuple = ()
    residual: bool = False  # adds its input to its last child's output


def linear(name, params=100, **more):
    return Module(name, "Linear", params, 10 * params, **more)


def block(name, *children):
    children = children or (linear("up"), Module("act", "GELU"), linear("down"))
    return Module(name, "Block", children=children, residual=True)


def report_of(*children, own_params=0, **fields):
    """The report of a model that runs its children one after another."""
    layers, flow = [], [FlowNode("input", "x", None, ())]

    def operate(label, layer, *sources):
        flow.append(
            FlowNode("operator", label, layer, tuple(FlowTensor(s, 0, SPEC) for s in sources))
        )

    def call(module, name, depth):
        index, source = len(layers), len(flow) - 1
        layers.append(None)
        for child in module.children:
            call(child, f"{name}.{child.name}" if name else child.name, depth + 1)
        if not module.children:
            operate(module.type.lower(), index, source)
        if module.residual:
            operate("add", index, len(flow) - 1, source)
        beneath = layers[index + 1 :]
        macs = module.macs + sum(layer.macs for layer in beneath)
        layers[index] = Layer(
            *(name, module.type, depth, (SPEC,), (SPEC,), module.params, module.macs),
            saved_bytes=4 * module.macs,
            total_params=module.params + sum(layer.params for layer in beneath),
            total_macs=macs,
            total_saved_bytes=4 * macs,
            marks=module.marks,
        )

    call(Module("", "Net", own_params, children=children), "", 0)
    flow.append(FlowNode("output", "output", None, (FlowTensor(len(flow) - 1, 0, SPEC),)))
    timeline = [Moment(1024, "forward", None), Moment(4096, "backward", layers[-1].name)]
    report = Report(
        "model.py:Net",
        "train",
        inputs=(SPEC,),
        params=layers[0].total_params,
        trainable_params=layers[0].total_params,
        macs=layers[0].total_macs,
        memory=Memory(peak=4096, at_peak={"activations": 4096}, peak_phase="backward"),
        layers=tuple(layers),
        details=SimpleNamespace(flow=flow, timeline=timeline),
    )
    return replace(report, **fields)


def _siblings(modules):
    """Runs of modules, each repeated and numbered as a loop would leave them."""
    runs = st.tuples(st.lists(modules, min_size=1, max_size=3), st.integers(1, 4))
    return st.lists(runs, min_size=1, max_size=2).map(
        lambda drawn: tuple(
            module._replace(name=f"{module.name}{position}")
            for position, module in enumerate(m for run, times in drawn for m in run * times)
        )
    )


_NAMES = st.sampled_from(["", "fc", "layers.", "卷积", "a_name_far_too_long_for_a_narrow_table_"])
_LEAVES = st.builds(linear, _NAMES, st.sampled_from([0, 7, 4096, 10**10]))


def _parents(modules):
    return st.builds(
        Module,
        name=_NAMES,
        type=st.sampled_from(["", "Block"]),
        params=st.sampled_from([0, 5]),
        macs=st.sampled_from([0, 3, 10**12]),
        marks=st.just(()),
        children=_siblings(modules),
        residual=st.booleans(),
    )


reports = _siblings(_LEAVES | _parents(_LEAVES | _parents(_LEAVES))).map(lambda m: report_of(*m))
