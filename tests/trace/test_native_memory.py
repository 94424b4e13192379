import ctypes
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from scripts import run
from torch import nn

import shapecheck
from shapecheck.errors import CannotCheckError


class Calls(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.linear, self.use = nn.Linear(4, 4), use

    def forward(self, x):
        x = self.linear(x)
        self.use(x.detach())
        return x


@pytest.mark.parametrize(
    "use",
    [
        lambda x: ctypes.memset(x.data_ptr(), 0, 4),
        lambda x: ctypes.string_at(x.data_ptr() + 4, 4),
        lambda x: ctypes.string_at(ctypes.c_void_p(x.data_ptr()), 4),
        lambda x: ctypes.string_at(int(x.data_ptr()), 4),
        lambda x: ctypes.cast(x.data_ptr(), ctypes.POINTER(ctypes.c_float))[0],
        lambda x: ctypes.c_float.from_address(x.data_ptr()).value,
        lambda x: ctypes.pythonapi.PyOS_strtol(x.data_ptr(), None, 10),
        lambda x: np.from_dlpack(x),
        lambda x: x.cuda().__cuda_array_interface__,
    ],
)
def test_memory_for_native_code_is_refused_at_its_line(use):
    place = f"test_native_memory.py:{use.__code__.co_firstlineno}"
    with pytest.raises(CannotCheckError, match=f"{place}.*native code"):
        shapecheck.analyze(Calls(use), torch.zeros(2, 4))


EXTENSION = """
#include <torch/csrc/utils/pybind.h>
PYBIND11_MODULE(reader, m) { m.def("first", [](at::Tensor x) { return *x.data_ptr<float>(); }); }
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="it compiles an extension")
def test_an_extension_that_reads_a_tensor_is_refused(tmp_path, monkeypatch):
    root = Path(torch.__file__).parent
    includes = root / "include", root / "include/torch/csrc/api/include"
    options = [f"-I{folder}" for folder in (*includes, sysconfig.get_path("include"))]
    options += [f"-L{root / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"]
    (tmp_path / "reader.cpp").write_text(EXTENSION)
    command = ["g++", "-shared", "-fPIC", "-std=c++20", "reader.cpp", "-o", "reader.so", *options]
    subprocess.run(command, cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    import reader

    assert reader.first(torch.ones(1)) == 1
    with pytest.raises(CannotCheckError, match="native code"):
        shapecheck.analyze(Calls(lambda x: reader.first(x)), torch.zeros(2, 4))


def test_a_capsule_is_refused():
    with pytest.raises(CannotCheckError, match="meta"):
        shapecheck.analyze(Calls(lambda x: torch.utils.dlpack.to_dlpack(x)), torch.zeros(2, 4))


def test_a_triton_kernel_is_refused(tmp_path):
    pytest.importorskip("triton")
    code = """
        import triton
        @triton.jit
        def kernel(pointer):
            pass
        kernel[(1,)](model.cuda()(x.cuda()))
    """
    with pytest.raises(CannotCheckError, match=r"kernel\[\(1,\)\]"):
        run(tmp_path, code)


def test_addresses_compare_as_real_ones_do():
    def compare(x):
        start, row, other = x.data_ptr(), x[1].data_ptr(), x.clone().data_ptr()
        assert start == x.view(-1).data_ptr() and start != other and start != 0
        assert row - start == 16 and start + 16 == row and start < row and row >= start
        assert len({start, x[0].data_ptr(), other}) == 2 and start % 16 == 0
        assert not hasattr(x.cpu(), "__cuda_array_interface__")

    model = Calls(compare)
    model(torch.zeros(2, 4))
    assert not shapecheck.analyze(model, torch.zeros(2, 4)).problems


def test_a_script_may_hand_over_its_data_but_not_its_weights(tmp_path):
    code = """
        import ctypes
        ctypes.memset(x.data_ptr(), 0, 4)
        step()
        ctypes.memset(model[0].weight.data_ptr(), 0, 4)
    """
    with pytest.raises(CannotCheckError, match=r"(?s)native code.*weight.data_ptr"):
        run(tmp_path, code)
