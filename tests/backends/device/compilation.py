"""Compiles, with no card, what a fit and a prediction would launch on one.

python -m tests.backends.device.compilation CAPABILITY prints a line of JSON for each kernel.
It is a program since Triton either interprets or compiles, from its import on.
"""

import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from maxmargin.backends.device import Device
from maxmargin.backends.device.convoy import Convoy
from maxmargin.backends.device.fused import rounds, tiles
from maxmargin.backends.device.kernel.rows import DeviceRows
from maxmargin.backends.device.kernel.tiles import Formula, Precision, Table
from maxmargin.backends.device.variables import Variables
from maxmargin.kernels.base import lowered
from maxmargin.tiles.expression import Program
from maxmargin.tiles.forms import float32_primitive
from tests.backends.device.families import KERNELS, STRING_KERNELS, samples, texts

POINTERS = {
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


class Compiler:
    """Stands in for `launch`."""

    def __init__(self, capability):
        self.target, self.family, self.seen = GPUTarget("cuda", capability, 32), "", set()

    def __call__(self, kernel, device, jobs, grid, *arrays, **fixed):
        options = {name: fixed.pop(name) for name in list(fixed) if name.startswith("num_")}
        types = [POINTERS[each.dtype] for each in (jobs, *arrays)]
        if (
            key := (kernel, *types, *map(str, fixed.values()), id(fixed.get("VALUES")))
        ) in self.seen:
            return
        self.seen.add(key)
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(fixed), strict=True))
        aligned = {(at,): [["tt.divisibility", 16]] for at in range(len(types))}
        source = ASTSource(kernel, signature, fixed, aligned)
        built = triton.compile(source, self.target, {**options, "enable_fp_fusion": True})
        found = {
            "family": self.family,
            "kernel": kernel.__name__,
            "type": types[1:2],
            "columns": fixed.get("COLUMNS"),
            "shared": built.metadata.shared,
            "spilled": spilled_bytes(built.asm["cubin"]),
            "tf32": ".tf32" in built.asm["ptx"],
            "atomics": bool(re.search(r"\b(atom|red)\.", built.asm["ptx"])),
        }
        print(json.dumps(found), flush=True)


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


class AsIfGpu(Device):
    def __init__(self):
        super().__init__("torch-cpu")
        self.is_gpu = True

    def wait(self):
        pass


def launch_all(formula, table):
    device, dtype, everyone = AsIfGpu(), table.features.dtype, table.whole()
    size = len(everyone.rows)
    for outputs in (100, 3, 1):
        fused = tiles.FusedTiles(formula, device, dtype, outputs)
        fused.product(everyone, everyone, device.zeros(size, outputs))
    state = Variables(0.0, False, everyone.rows, *device.zeros(6, size))
    steps = rounds.FusedRounds(state, precision := Precision(fused, table), Convoy())
    steps.move(np.arange(2), np.ones(2))
    steps.block(np.arange(2), precision)


def main(capability):
    tiles.launch = rounds.launch = compiler = Compiler(capability)
    families = [(each, samples(40, 0)) for each in KERNELS]
    for kernel, X in families + [(each, texts(each)) for each in STRING_KERNELS]:
        program, compiler.family = Program(lowered(kernel)), repr(kernel)
        double, table = (
            (rows := DeviceRows(program, X, Device("torch-cpu"))).plain.formula,
            rows.float64.table,
        )
        launch_all(double, table)
        forms = [float32_primitive(program, term) for term in program.terms]
        launch_all(Formula(program, forms, double.widths), Table(*(each.float() for each in table)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
