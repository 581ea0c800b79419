"""Compiles, with no card, what a fit and a prediction would launch on one.

python -m tests.backends.torch.compilation CAPABILITY [all] prints a line of JSON for each kernel.
It is a program since Triton either interprets or compiles, from its import on.

A family has four passes in each precision. Without "all", only the families with the most demanding
tiles compile them all, and each other family compiles one of them, in turn.
"""

import json
import math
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
from tests.backends.torch import ptx
from tests.backends.torch.families import KERNELS, STRING_KERNELS, samples, texts

#: A family for each shape of tile.
DEMANDING = [KERNELS[1], KERNELS[5], *KERNELS[-2:]]
#: The outputs of each pass. With none, it stores the kernel values.
PASSES = [1, 3, 100, 0]


class Compiler:
    """Stands in for the driver. A launch then takes its usual course, as far as the binary."""

    def __init__(self, capability):
        self.target, self.family, self.seen = GPUTarget("cuda", capability, 32), "", set()
        self.grids = {}

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target

    def install(self):
        run = JITFunction.run

        def compile_only(kernel, *arguments, **options):
            built = run(kernel, *arguments, **options | {"warmup": True})
            self.grids[built.name] = options["grid"]
            self.report(built, options)

        triton.runtime.driver.set_active(self)
        JITFunction.run, torch.cuda.device = compile_only, nullcontext

    def report(self, built, options):
        if built.hash in self.seen:
            return
        self.seen.add(built.hash)
        found = {
            "family": self.family,
            "kernel": built.name,
            "terms": options.get("TERMS"),
            "columns": options.get("COLUMNS"),
            "shared": built.metadata.shared,
            **spills(built.asm["cubin"]),
            "tf32": ".tf32" in built.asm["ptx"],
            "atomics": bool(re.search(r"\b(atom|red)\.", built.asm["ptx"])),
            "products": float32_products(built),
        }
        print(json.dumps(found), flush=True)


def spills(cubin):
    """Tell how many bytes spill from a thread's registers, and whether a loop touches them."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()

        def output(tool, option):
            return subprocess.check_output([tool.path, option, file.name], text=True)

        tools = triton.knobs.nvidia
        size = int(re.search(r"STACK:(\d+)", output(tools.cuobjdump, "-res-usage"))[1])
        code = output(tools.nvdisasm, "-c") if size else ""
    # A loop reaches from a label to a later branch to it.
    branches = re.finditer(r"BRA.*`\((\S+)\)", code)
    loops = (code[code.index(f"{each[1]}:") : each.start()] for each in branches)
    return {"spilled": size, "in a loop": any(re.search(r"\b(LDL|STL)", each) for each in loops)}


def float32_products(built):
    """Describe the inner loop of each matrix product in float32."""
    code = ptx.Ptx(built.asm["ptx"])
    return [
        {"conflict": code.worst_conflict(loop), "in flight": ptx.copies_in_flight(loop)}
        for loop in code.inner_loops()
        if "cp.async" in loop and ".f64" not in loop
    ]


class AsIfGpu(Device):
    def __init__(self):
        super().__init__("torch-cpu")
        self.is_gpu = True

    def get(self, tensor):
        return np.zeros(tensor.shape)


def launch_pass(formula, table, outputs):
    device, everyone = AsIfGpu(), table.whole()
    size, fused = (
        len(everyone.rows),
        tiles.FusedTiles(formula, device, table.features.dtype, outputs),
    )
    if outputs:
        fused.product(everyone, everyone, device.zeros(size, outputs))
    else:
        fused.store(everyone, everyone, device.empty(size, size, dtype=fused.dtype))


def launch_round(formula, table, moved):
    device, everyone = AsIfGpu(), table.whole()
    precision = Precision(tiles.FusedTiles(formula, device, table.features.dtype, 0), table)
    state = Variables(0.0, False, everyone.rows, *device.zeros(6, len(everyone.rows)))
    steps = rounds.FusedRounds(state, precision, LaunchBatcher())
    steps.move(np.arange(moved), np.ones(moved))
    steps.block(np.arange(moved), precision)
    steps.worst_violators(1)


def precisions(kernel, X):
    program = Program(lowered(kernel))
    rows = DeviceRows(program, X, Device("torch-cpu"))
    double, table = rows.plain.formula, rows.float64.table
    yield double, table
    if not rows.is_linear:  # which has no float32
        forms = [float32_primitive(program, term) for term in program.terms]
        yield Formula(program, forms, double.widths), DeviceTable(*(each.float() for each in table))


def main(capability, is_thorough):
    (compiler := Compiler(capability)).install()
    families = [(each, samples(40, 0)) for each in KERNELS]
    families += [(each, texts(each)) for each in STRING_KERNELS]
    for turn, (kernel, X) in enumerate(families):
        compiler.family = repr(kernel)
        for own, (formula, table) in enumerate(precisions(kernel, X), turn):
            for outputs in PASSES if is_thorough or kernel in DEMANDING else [PASSES[own % 4]]:
                launch_pass(formula, table, outputs)
            if kernel == KERNELS[1]:
                launch_round(formula, table, 2)
    compiler.family = "known code"
    for formula, table in precisions(RBF(0.01), samples(2049, 0, width=64)):
        for outputs in PASSES:
            launch_pass(formula, table, outputs)
        launch_round(formula, table, 512)
    print(json.dumps({"programs of a small round": math.prod(compiler.grids["partial_sums"])}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] == ["all"])
