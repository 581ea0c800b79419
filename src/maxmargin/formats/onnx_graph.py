"""Builds an ONNX graph from ordinary arithmetic, so that a formula reads as it does in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from maxmargin._arrays import dense
from maxmargin._idioms import import_extra

#: The opset version of each operator domain that a graph may use.
OPSETS = {"": 17, "ai.onnx.ml": 3}
#: The version of ONNX's file format that goes with opset 17.
_IR_VERSION = 8
#: The most bytes of constants. A protocol buffer holds 2 GiB, and the nodes need some of that.
MAX_BYTES = 2**31 - 2**24
#: The types in which a constant may be stored, narrowest first.
_STORED_TYPES = (np.uint8, np.int8, np.int16, np.int32, np.float32)
#: Narrowing must save this many bytes, to pay for its nodes.
_LEAST_SAVING = 1024


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    """Return a method of `Tensor` that adds the binary ONNX operator `name` to the graph."""

    def apply(own: Tensor, other: Any) -> Tensor:
        if reflected:
            return own.graph.op(name, other, own)
        # ONNX Runtime drops an addition or a multiplication that would do nothing in float32, so
        # those are written in a form that it keeps.
        if name in ("Add", "Sub") and _is_nearly(other, 0):
            return own.graph.op("Sum", own, other if name == "Add" else -other)
        if name in ("Mul", "Div") and _is_nearly(other, 1):
            return own.graph.op(name, own.graph.op(name, own, 2 * other), 0.5)
        return own.graph.op(name, own, other)

    return apply


def _is_nearly(constant: Any, neutral: float) -> bool:
    """Return whether `constant` is a scalar, not `neutral`, that float32 may round to it."""
    if isinstance(constant, Tensor) or np.size(constant) != 1:
        return False
    return bool(0 < abs(np.asarray(constant).item() - neutral) < (1e-6 if neutral else 1e-37))


def _narrowest(rows: np.ndarray) -> np.ndarray:
    """Return for each row the first of `_STORED_TYPES` that is exact, or their number if none."""

    def is_exact(part: np.ndarray, dtype: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            again = part.astype(dtype).astype(part.dtype)
        return ((again == part) & (np.signbit(again) == np.signbit(part))).all(axis=1)

    chosen = np.full(len(rows), len(_STORED_TYPES))
    for place, dtype in enumerate(_STORED_TYPES):
        # A few numbers rule out most rows.
        left = np.flatnonzero((chosen > place) & is_exact(rows[:, :16], dtype))
        chosen[left[is_exact(rows if len(left) == len(rows) else rows[left], dtype)]] = place
    return chosen


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in the graph, with NumPy's operators. A Python number as operand is float64."""

    graph: Graph
    name: str

    __array_ufunc__ = None  # Makes NumPy leave `array + tensor` to this class.
    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __matmul__, __pow__ = _operator("MatMul"), _operator("Pow")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __eq__ = _operator("Equal")  # type: ignore[assignment]

    def sum(self, axis: int, *, keepdims: bool = True) -> Tensor:
        return self.graph.op("ReduceSum", self, np.array([axis]), keepdims=int(keepdims))

    def argmax(self) -> Tensor:
        return self.graph.op("ArgMax", self, axis=1, keepdims=0)

    def take(self, positions: Any, axis: int) -> Tensor:
        return self.graph.op("Gather", self, np.array(positions, dtype=np.int64), axis=axis)

    def transposed(self) -> Tensor:
        return self.graph.op("Transpose", self, perm=[1, 0])

    def reshape(self, *shape: int) -> Tensor:
        return self.graph.op("Reshape", self, np.array(shape))

    def new_axis(self, axis: int) -> Tensor:
        return self.graph.op("Unsqueeze", self, np.array([axis]))

    def astype(self, dtype: Any) -> Tensor:
        return self.graph.op("Cast", self, to=self.graph.element_type(dtype))


class Graph:
    """An ONNX graph under construction.

    It has the few NumPy functions that a kernel's program calls, so it can serve as a namespace.
    """

    def __init__(
        self, reserved: Sequence[str] = (), prefix: str = "", input_dtype: Any = float
    ) -> None:
        """Start an empty graph whose own names avoid those in `reserved`.

        With a `prefix` on its names, it can be part of another graph.
        """
        self._onnx = import_extra("onnx", extra="onnx", purpose="Export to ONNX")
        self._names, self._prefix, self._input_dtype = set(reserved), prefix, input_dtype
        #: The outputs, by the names that were asked for.
        self.results: dict[str, Tensor] = {}
        self._rows: Tensor | None = None
        self._numbers = count()
        self._size = 0
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def element_type(self, dtype: Any) -> int:
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _new(self, name: str = "") -> Tensor:
        """Return a tensor with an unused name, based on `name` if one is given."""
        name = self._prefix + (name or f"t{next(self._numbers)}")
        while name in self._names:
            name += "_"
        self._names.add(name)
        return Tensor(self, name)

    def _info(self, name: str, dtype: Any, shape: Sequence[Any] | None) -> Any:
        return self._onnx.helper.make_tensor_value_info(name, self.element_type(dtype), shape)

    def input(self, name: str, dtype: Any, *width: int) -> Tensor:
        """Declare an input of shape (n_samples, *width). A numeric one is cast to float64."""
        self._names.add(name)
        given = self._input_dtype if dtype is float else dtype
        self._inputs.append(self._info(name, given, ["n_samples", *width]))
        return Tensor(self, name) if given == np.dtype(dtype) else Tensor(self, name).astype(float)

    def never_empty(self, X: Tensor) -> Tensor:
        """Pad an empty batch with one row, since some operators crash on it. `output` drops it."""
        self._rows = self.op("Shape", X).take([0], axis=0)
        pads = (self._rows == np.array([0])).astype(np.int64) * np.array([0, 0, 1, 0])
        return self.op("Pad", X, pads)

    def output(self, name: str, value: Tensor, dtype: Any, *width: int) -> None:
        """Declare an output of shape (n_samples, *width). `never_empty` must be called first."""
        result = self.results[name] = self._new(name)
        operands = [each.name for each in map(self.constant, (value, np.array([0]), self._rows))]
        self.nodes.append(self._onnx.helper.make_node("Slice", operands, [result.name]))
        self._outputs.append(self._info(result.name, dtype, ["n_samples", *width]))

    def check_room(self, shape: Sequence[int]) -> None:
        """Raise if a float64 constant of this shape would take the graph past `MAX_BYTES`."""
        if self._size + 8 * math.prod(shape) > MAX_BYTES:
            raise ValueError(
                f"ONNX needs a dense array of shape {tuple(shape)} for this model, which passes "
                "its limit of 2 GiB. Use save or to_libsvm."
            )

    def constant(self, value: Any) -> Tensor:
        """Add an array or a number as a constant. A `Tensor` is returned as it is."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, int | float):
            value = np.array(value, dtype=float)
        self.check_room(value.shape)
        array = dense(value)
        self._size += array.nbytes
        return self._narrowed(array) or self._stored(array)

    def _stored(self, array: np.ndarray) -> Tensor:
        tensor = self._new()
        self.constants.append(self._onnx.numpy_helper.from_array(array, tensor.name))
        return tensor

    def _narrowed(self, array: np.ndarray) -> Tensor | None:
        """Store each row in the narrowest type that keeps its bits, or return None if none gains.

        A runtime widens and joins the rows once, when it folds the constants of a new session.
        """
        if array.dtype not in (np.float64, np.int64) or array.nbytes <= _LEAST_SAVING:
            return None
        types: list[Any] = [*_STORED_TYPES, array.dtype]
        chosen = _narrowest(array if array.ndim == 2 else array.reshape(1, -1))
        width = np.array([np.dtype(each).itemsize for each in types])[chosen].mean()
        if width > 0.75 * array.itemsize or array.nbytes - width * array.size < _LEAST_SAVING:
            return None
        if len(used := np.unique(chosen)) == 1:
            return self._stored(array.astype(types[used[0]])).astype(array.dtype)
        groups = (self._stored(array[chosen == each].astype(types[each])) for each in used)
        joined = self.op("Concat", *(group.astype(array.dtype) for group in groups), axis=0)
        return joined.take(chosen.argsort(kind="stable").argsort(), axis=0)

    def op(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        """Add a node with one output, and return that output."""
        names, result = [self.constant(operand).name for operand in operands], self._new()
        self.nodes.append(self._onnx.helper.make_node(operator, names, [result.name], **attributes))
        return result

    def row_by_row(self, function: Callable[[Tensor], Tensor], X: Tensor) -> Tensor:
        """Apply `function` to each row in a Scan, so that its temporaries hold one row only."""
        outer, self.nodes, row = self.nodes, [], self._new()
        result = function(row)
        ends = ([self._info(end.name, float, [None])] for end in (row, result))
        body = self._onnx.helper.make_graph(self.nodes, "row", *ends)
        self.nodes = outer
        return self.op("Scan", X, body=body, num_scan_inputs=1)

    def repeat(
        self, step: Callable[[Tensor], tuple[Tensor, Tensor]], start: Tensor, most: int
    ) -> Tensor:
        """Apply `step` to a matrix up to `most` times in a Loop, and return the last matrix.

        `step` returns whether to go on, and the next matrix.
        """
        outer, self.nodes = self.nodes, []
        number, going, state = self._new(), self._new(), self._new()
        goes_on, following = step(state)
        scalars = [self._info(number.name, np.int64, []), self._info(going.name, bool, [])]
        body = self._onnx.helper.make_graph(
            self.nodes,
            "step",
            [*scalars, self._info(state.name, float, [None, None])],
            [self._info(goes_on.name, bool, []), self._info(following.name, float, [None, None])],
        )
        self.nodes = outer
        return self.op("Loop", np.array(most), np.array(True), start, body=body)

    def exp(self, x: Tensor) -> Tensor:
        return self.op("Exp", x)

    def sin(self, x: Tensor) -> Tensor:
        return self.op("Sin", x)

    def cos(self, x: Tensor) -> Tensor:
        return self.sin(x + math.pi / 2)  # older runtimes have no cosine in float64

    def tanh(self, x: Tensor) -> Tensor:
        return self.op("Tanh", x)

    def sqrt(self, x: Tensor) -> Tensor:
        return self.op("Sqrt", x)

    def clip(self, x: Tensor, low: float, high: float | None) -> Tensor:
        x = self.op("Max", x, low)
        return x if high is None else self.op("Min", x, high)

    def where(self, condition: Tensor, yes: Any, no: Any) -> Tensor:
        return self.op("Where", condition, yes, no)

    def model(self, name: str) -> Any:
        """Return the finished graph as an ``onnx.ModelProto``."""
        helper = self._onnx.helper
        used = {"", *(node.domain for node in self.nodes)}
        return helper.make_model(
            helper.make_graph(self.nodes, name, self._inputs, self._outputs, self.constants),
            opset_imports=[
                helper.make_opsetid(*pair) for pair in OPSETS.items() if pair[0] in used
            ],
            ir_version=_IR_VERSION,
            producer_name="maxmargin",
        )
