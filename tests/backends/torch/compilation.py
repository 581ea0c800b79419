"""Compiles, with no card, what a fit and a prediction would launch on one.

python -m tests.backends.torch.compilation CAPABILITY prints a line of JSON for each kernel.
It is a program since Triton either interprets or compiles, from its import on.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from maxmargin.backends.torch import Device
from maxmargin.backends.torch.fused import rounds, tiles
from maxmargin.backends.torch.launch_batcher import LaunchBatcher
from maxmargin.backends.torch.rows import DeviceRows
from maxmargin.backends.torch.tiles import DeviceTable, Formula, Precision
from maxmargin.backends.torch.variables import Variables
from maxmargin.kernels import RBF
from maxmargin.kernels.base import lowered
from maxmargin.tiles.expression import Program
from maxmargin.tiles.forms import float32_primitive
from tests.backends.torch.families import KERNELS, STRING_KERNELS, samples, texts


class Compiler:
    """Stands in for the driver. A launch then takes its usual course, as far as the binary."""

    def __init__(self, capability):
        self.target, self.family, self.seen = GPUTarget("cuda", capability, 32), "", set()

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target

    def install(self):
        run = JITFunction.run

        def compile_only(kernel, *arguments, **options):
            self.report(run(kernel, *arguments, **options | {"warmup": True}), options)

        triton.runtime.driver.set_active(self)
        JITFunction.run, torch.cuda.device = compile_only, nullcontext

    def report(self, built, options):
        if built.hash in self.seen:
            return
        self.seen.add(built.hash)
        found = {
            "family": self.family,
            "kernel": built.name,
            "columns": options.get("COLUMNS"),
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

    def get(self, tensor):
        return np.zeros(tensor.shape)


def launch_all(formula, table):
    device, dtype, everyone = AsIfGpu(), table.features.dtype, table.whole()
    size = len(everyone.rows)
    for outputs in (100, 3, 1):
        fused = tiles.FusedTiles(formula, device, dtype, outputs)
        fused.product(everyone, everyone, device.zeros(size, outputs))
    state = Variables(0.0, False, everyone.rows, *device.zeros(6, size))
    steps = rounds.FusedRounds(state, precision := Precision(fused, table), LaunchBatcher())
    steps.move(np.arange(2), np.ones(2))
    steps.block(np.arange(2), precision)
    steps.worst_violators(1)


def main(capability):
    (compiler := Compiler(capability)).install()
    families = [(repr(each), each, samples(40, 0)) for each in KERNELS]
    families += [(repr(each), each, texts(each)) for each in STRING_KERNELS]
    families += [("known code", RBF(0.01), samples(1024, 0, width=64))]
    for compiler.family, kernel, X in families:
        program = Program(lowered(kernel))
        rows = DeviceRows(program, X, Device("torch-cpu"))
        double, table = rows.plain.formula, rows.float64.table
        launch_all(double, table)
        if rows.is_linear:  # which has no float32
            continue
        forms = [float32_primitive(program, term) for term in program.terms]
        launch_all(
            Formula(program, forms, double.widths), DeviceTable(*(each.float() for each in table))
        )


if __name__ == "__main__":
    main(int(sys.argv[1]))
