"""The report and its parts. Counts are integers, and memory is in bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from shapecheck.report.fixes import Fix
from shapecheck.report.review import Budget, CheckpointTrial, Diff
from shapecheck.report.time import Time

if TYPE_CHECKING:
    import torch.fx

    from shapecheck.report.script import ScriptReport

SCHEMA = 1

Severity = Literal["error", "warning", "note"]


class TensorSpec(NamedTuple):
    """A tensor's shape and dtype."""

    shape: tuple[int, ...]
    dtype: str
    names: tuple[str, ...] | None = None  # the shape in named dimensions: ("B", "64", "H//2")

    def __str__(self) -> str:
        sizes = self.names or tuple(map(str, self.shape))
        return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"

    def to_dict(self) -> dict[str, Any]:
        named = {"names": list(self.names)} if self.names else {}
        return {"shape": list(self.shape), "dtype": self.dtype, **named}


class Layer(NamedTuple):
    """One call of a module, or one costly operator outside any leaf module.

    Layers come in call order, each parent before its children, and the first is the model itself,
    named "". `params`, `macs`, `other_flops` and `saved_bytes` are the row's own, so they add up to
    the report's totals; the `total_` figures include the rows beneath it.
    """

    name: str  # "features.0"; for an operator, its module's name and its own: "attn.matmul"
    type: str  # "Conv2d", "matmul"
    depth: int
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    params: int = 0  # a shared tensor counts in the first row that holds it
    macs: int = 0
    other_flops: int = 0
    saved_bytes: int = 0  # kept for backward
    total_params: int = 0
    total_macs: int = 0
    total_saved_bytes: int = 0
    # Any of: operator, shared, frozen, never-called, called-again, unregistered, repaired, failed.
    marks: tuple[str, ...] = ()
    macs_formula: str | None = None  # of total_macs, with named dimensions
    time_ms: float | None = None  # with a card: forward and backward, for the whole step
    total_time_ms: float | None = None

    @property
    def flops(self) -> int:
        return 2 * self.macs

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {
            "inputs": [spec.to_dict() for spec in self.inputs],
            "outputs": [spec.to_dict() for spec in self.outputs],
            "flops": self.flops,
            "marks": list(self.marks),
        }


@dataclass(frozen=True)
class Finding:
    """One mistake, or one piece of advice: what it is, where, and how to mend it."""

    rule: str
    severity: Severity
    message: str
    help: str = ""
    module: str | None = None
    file: str | None = None
    line: int | None = None  # where the mistake takes effect
    source: str | None = None  # the text of that line
    column: int | None = None  # source[column:end_column] is the expression at fault
    end_column: int | None = None
    label: str = ""  # shown beside the carets
    fix_file: str | None = None
    fix_line: int | None = None  # the line to change
    fix_source: str | None = None
    node: int | None = None  # the index, in `Details.flow`, of the operator at fault
    cell: str = ""  # in a notebook, where `line` is: "cell 4, line 7"
    fix_cell: str = ""
    fix: Fix | None = None
    other_fixes: tuple[Fix, ...] = ()  # repairs that are as likely as `fix`; then none is safe
    epoch: int | None = None  # in a script, when it would strike; both count from 1
    step: int | None = None

    @property
    def fixes(self) -> tuple[Fix, ...]:
        return (self.fix, *self.other_fixes) if self.fix else self.other_fixes

    def to_dict(self) -> dict[str, Any]:
        fixes = [
            {"title": fix.title, "safe": fix.safe, "edits": list(map(asdict, fix.edits))}
            for fix in self.fixes
        ]
        first = fixes.pop(0) if self.fix else None
        return vars(self) | {"fix": first, "other_fixes": fixes}


@dataclass(frozen=True)
class Memory:
    """What one step allocates on one device."""

    peak: int = 0  # the most that is allocated at once, on one device
    parameters: int = 0
    buffers: int = 0
    activations: int = 0  # train: what forward keeps for backward; eval: the most live at once
    gradients: int = 0
    optimizer: int = 0
    inputs: int = 0
    peak_phase: str = "forward"  # forward, loss, backward or optimizer
    peak_layer: str | None = None
    at_peak: Mapping[str, int] = field(default_factory=dict)  # by kind; adds up to `peak`
    overhead: Mapping[str, int] = field(default_factory=dict)  # CUDA only: beyond `peak`, by kind

    @property
    def required(self) -> int:
        """An estimate of what the device must have."""
        return self.peak + sum(self.overhead.values())

    def to_dict(self) -> dict[str, Any]:
        # The last key tells a comparison that this is no report of 0.1, whose peaks had none.
        return asdict(self) | {"required": self.required, "includes_workspaces": True}


@dataclass(frozen=True)
class Fit:
    """The answer to `--fit`."""

    limit: int
    max_batch: int  # the largest batch that runs on a device of `limit` bytes; 0 if none does
    safe_batch: int  # the same, with `headroom` of the device left free
    advice: tuple[str, ...] = ()  # what would help if nothing fits, or what else sets the limit
    dimension: str | None = None  # with `vary`: the dimension of which those two are sizes
    headroom: float = 0.0  # a share of `limit`


@dataclass(frozen=True)
class NamedSizes:
    """The report's costs as formulas in the named dimensions."""

    sizes: Mapping[str, int]  # where the report's numbers were evaluated
    formulas: Mapping[str, str]  # "macs" and "flops", in Python syntax
    conditions: tuple[str, ...] = ()  # the sizes that the model accepts, or that formulas hold for


class FlowTensor(NamedTuple):
    """One tensor in the data flow."""

    maker: int  # the index of its node
    position: int  # among that node's results
    spec: TensorSpec


class FlowNode(NamedTuple):
    """An input, an operator or the model's return, in the data flow."""

    kind: Literal["input", "operator", "output"]
    label: str
    layer: int | None  # an index into `Report.layers`; None for inputs, outputs and the loss
    sources: tuple[FlowTensor, ...]  # what it reads, besides weights and constants
    added: bool = False  # by a repair


class Moment(NamedTuple):
    """The most that was allocated during one stretch of the step."""

    allocated: int
    phase: str
    layer: str | None


class Details(Protocol):
    """The bulky views of a run, each made when it is first read."""

    @property
    def graph(self) -> torch.fx.Graph: ...
    @property
    def graph_module(self) -> torch.fx.GraphModule: ...
    @property
    def flow(self) -> Sequence[FlowNode]: ...
    @property
    def timeline(self) -> Sequence[Moment]: ...


@dataclass(frozen=True)
class Report:
    """All that a check found out about one model."""

    model: str
    mode: str
    device: str = "cuda"
    settings: Mapping[str, str] = field(default_factory=dict)  # loss, optimizer, precision, …
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    params: int = 0
    trainable_params: int = 0
    macs: int = 0
    other_flops: int = 0
    backward_flops: int = 0
    memory: Memory = field(default_factory=Memory)
    layers: tuple[Layer, ...] = ()
    findings: tuple[Finding, ...] = ()
    assumptions: tuple[str, ...] = ()
    uncounted_ops: tuple[str, ...] = ()
    complete: bool = True  # False if an error stopped the run: figures go only as far as it got
    repaired: bool = False  # True if figures are those of the model with its errors repaired
    time: Time | None = None  # with a card
    fit: Fit | None = None
    named: NamedSizes | None = None
    budgets: tuple[Budget, ...] = ()
    checkpoint: CheckpointTrial | None = None
    diff: Diff | None = None  # against the baseline
    details: Details | None = field(default=None, compare=False, repr=False)

    @property
    def flops(self) -> int:
        return 2 * self.macs

    @property
    def max_batch(self) -> int | None:
        return self.fit.max_batch if self.fit else None

    @property
    def formulas(self) -> Mapping[str, str]:
        return self.named.formulas if self.named else {}

    @property
    def problems(self) -> tuple[Finding, ...]:
        """The findings that fail a check: errors and warnings."""
        return tuple(finding for finding in self.findings if finding.severity != "note")

    def figure(self, key: str) -> int:
        """The total under a key of `FIGURES`."""
        return self.memory.peak if key == "memory" else int(getattr(self, key))

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data."""
        data = {
            "schema": SCHEMA,
            "model": self.model,
            "mode": self.mode,
            "device": self.device,
            "settings": dict(self.settings),
            "inputs": [spec.to_dict() for spec in self.inputs],
            "outputs": [spec.to_dict() for spec in self.outputs],
            "params": self.params,
            "trainable_params": self.trainable_params,
            "macs": self.macs,
            "flops": self.flops,
            "other_flops": self.other_flops,
            "backward_flops": self.backward_flops,
            "memory": self.memory.to_dict(),
            "layers": [layer.to_dict() for layer in self.layers],
            "findings": [finding.to_dict() for finding in self.findings],
            "assumptions": list(self.assumptions),
            "uncounted_ops": list(self.uncounted_ops),
            "complete": self.complete,
            "repaired": self.repaired,
        }
        if self.time:
            data["time"] = self.time.to_dict()
        if self.fit:
            data["max_batch"] = self.fit.max_batch
            data["fit"] = asdict(self.fit) | {"advice": list(self.fit.advice)}
        if self.named:
            data["formulas"] = dict(self.named.formulas)
            data["dims"] = dict(self.named.sizes)
            data["conditions"] = list(self.named.conditions)
        if self.budgets:
            data["budgets"] = [budget.to_dict() for budget in self.budgets]
        if self.checkpoint:
            data["checkpoint"] = self.checkpoint._asdict()
        if self.diff:
            data["diff"] = self.diff.to_dict()
        return data


class Outcome(NamedTuple):
    """What came of checking one model or script: its report, or why there is none."""

    name: str | None  # its key in pyproject.toml; None for one named on the command line
    report: Report | ScriptReport | None = None
    error: str = ""
    config: str | None = None  # the pyproject.toml that lists it
    is_script: bool = False

    @property
    def status(self) -> int:
        """The command's exit status, were this the only model."""
        return int(bool(self.report.problems)) if self.report else 2
