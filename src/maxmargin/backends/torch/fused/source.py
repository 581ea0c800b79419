"""Generates the Triton function that computes one tile of a lowered kernel's values.

The steps' constants are read from memory, so kernels that differ only in those share their code.

The generated text calls the Triton functions at the end of this module. In those, `x` and `y` point
at the features of the tile's rows and columns, and `x_norms` and `y_norms` at their squared
lengths. `panel` points at the columns' features as `passes.pack` leaves them, in float32 only.
`edges` points at the term's first column and the next term's, in strides.
"""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from maxmargin.backends.placement import STRIDE
from maxmargin.backends.torch.fused.jobs import between
from maxmargin.backends.torch.tiles import PRODUCT_FORMS
from maxmargin.tiles.expression import Program, Step

#: The source of each elementwise step, for operands x and y and constants a and b.
_STEPS = {
    "affine": "{a} * {x} + {b}",
    "decay": "tl.exp({a} * {x})",
    "exp": "tl.exp({x})",
    "tanh": "tanh({x})",
    "sqrt": "sqrt({x})",
    "real_power": "tl.exp({a} * tl.log({x}))",
    "add": "{x} + {y}",
    "multiply": "{x} * {y}",
    "ratio": "tl.where({y} == 0, 1, {x} / {y})",
}
_STRIDE = tl.constexpr(STRIDE)
#: The features that a thread reads with one instruction, where no matrix product applies.
_GULP = tl.constexpr(4)


def source_of(program: Program, forms: Sequence[str]) -> str:
    """Return the source of a function `values`, with one register for each term and step."""
    lines = [f"r{at} = {_term(form, at)}" for at, form in enumerate(forms)]
    for at, step in enumerate(program.steps):
        x, y = (f"r{register}" for register in program.inputs(step))
        a, b = (f"tl.load(constants + {2 * at + each})" for each in (0, 1))
        out = f"r{len(forms) + at}"
        if step.operation == "power":
            lines += _power(out, x, step)
        else:
            lines.append(f"{out} = {_STEPS[step.operation].format(x=x, y=y, a=a, b=b)}")
    lines.append(f"return r{len(forms) + len(program.steps) - 1}")
    head = "def values(x, y, panel, x_norms, y_norms, edges, constants):"
    return "\n    ".join([head, *lines]) + "\n"


def constants_of(program: Program) -> list[float]:
    """Return each step's two constants, and then a zero: an empty tensor has no address."""
    return [*(each for step in program.steps for each in (step.a, step.b)), 0.0]


def _term(form: str, at: int) -> str:
    """Return the source of the call that computes pairwise term number `at`."""
    if form in PRODUCT_FORMS:
        norms = "" if form == "dot" else f", x_norms + {at}, y_norms + {at}"
        return f"{form}(x, y, panel, edges + {at}{norms})"
    return f"by_features(x, y, edges + {at}, {form!r})"


def _power(out: str, x: str, step: Step) -> list[str]:
    """Return the lines that raise x to an integer power, by squaring from the highest bit down."""
    if not step.a:
        return [f"{out} = tl.full({x}.shape, 1, {x}.dtype)"]
    factors = {"0": out, "1": f"{out} * {x}"}
    return [f"{out} = {x}", *(f"{out} = {out} * {factors[bit]}" for bit in f"{int(step.a):b}"[1:])]


@functools.cache
def function_of(source: str) -> Any:
    """Turn the text from `source_of` into a Triton function."""
    # Triton reads a function's text through `inspect`, which looks in this cache.
    name = f"<maxmargin {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope = dict(globals())
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["values"])


@triton.jit
def dot(x: tl.tensor, y: tl.tensor, panel: tl.tensor, edges: tl.tensor) -> tl.tensor:
    """Return a tile of ⟨x, y⟩."""
    total = tl.full((x.shape[0], y.shape[0]), 0, x.dtype.element_ty)
    for stride in between(tl.load(edges), tl.load(edges + 1)):
        features = stride * _STRIDE + tl.arange(0, _STRIDE)
        left = tl.load(x[:, None] + features)
        if x.dtype.element_ty == tl.float32:
            right = tl.load(panel + features[:, None] * y.shape[0])
        else:  # the tensor cores' operands are swizzled, whatever their order
            right = tl.load(y + features[:, None])
        # The default is TF32, which the error bounds do not count.
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=x.dtype.element_ty)
    return total


@triton.jit
def expanded_distance(
    x: tl.tensor,
    y: tl.tensor,
    panel: tl.tensor,
    edges: tl.tensor,
    x_norms: tl.tensor,
    y_norms: tl.tensor,
) -> tl.tensor:
    """Return a tile of ‖x‖² + ‖y‖² − 2⟨x, y⟩, clipped at zero."""
    products = dot(x, y, panel, edges)
    distance = tl.load(x_norms)[:, None] + tl.load(y_norms)[None, :] - 2 * products
    return tl.where(distance < 0, 0, distance)  # a maximum would hide an overflow's NaN


@triton.jit
def by_features(x: tl.tensor, y: tl.tensor, edges: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Return a tile of a term that is summed feature by feature. The last `FORM` is χ²."""
    total = tl.full((x.shape[0], y.shape[0]), 0, x.dtype.element_ty)
    for chunk in between(
        tl.load(edges) * (_STRIDE // _GULP), tl.load(edges + 1) * (_STRIDE // _GULP)
    ):
        # With the features on the first axis, each thread sums its own and no shuffle is needed.
        features = chunk * _GULP + tl.arange(0, _GULP)[:, None]
        left, right = tl.load(x + features)[:, :, None], tl.load(y + features)[:, None, :]
        if FORM == "squared_distance":
            parts = (left - right) * (left - right)
        elif FORM == "manhattan":
            parts = tl.abs(left - right)
        elif FORM == "minimum":
            parts = tl.minimum(left, right)
        else:
            both = left + right
            parts = tl.where(both > 0, (left - right) * (left - right) / both, 0)
        total += tl.sum(parts, 0)
    return total


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-2 * tl.abs(x))
    size = (1 - decay) / (1 + decay)
    return tl.where(x < 0, -size, size)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    x = tl.where(x < 0, 0, x)
    # In float32 the plain root is an approximation.
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)
