"""Checkpoints: a fit writes its coefficients to a file as it goes, and a later fit resumes.

The file's header has the defining parameters and a fingerprint (a hash) of the data, so that the
checkpoint of another fit is refused.
"""

from __future__ import annotations

import json
import numbers
import os
import pickle
import re
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import Streamed, in_parts
from maxmargin._atomic import atomic_write
from maxmargin._types import Data, Floats, Indices
from maxmargin.formulations.base import Formulation, Task
from maxmargin.formulations.data import Dataset
from maxmargin.kernels import FromFunction
from maxmargin.kernels.base import samples_for, takes_as_given
from maxmargin.kernels.custom import FromNumericFunction, with_numeric_functions
from maxmargin.kernels.samples import as_objects, unwrapped
from maxmargin.optim.control import Observer, Round
from maxmargin.optim.problem import DualProblem, ProblemBatch, SparseBeta, variable_names
from maxmargin.runtime.kernel_choice import resolve_kernel
from maxmargin.runtime.settings import Settings

#: The tag by which a file is known as a checkpoint of this layout.
_FORMAT = "maxmargin checkpoint 1"
#: A fingerprint depends on pickle's default protocol, which is 4 before Python 3.14 and then 5.
_PROTOCOLS = (4, 5)
#: The pickle protocol that `fingerprint` uses at present.
_protocol = ContextVar("protocol", default=pickle.DEFAULT_PROTOCOL)
#: The parameters that define the optimum. The others may change between two runs.
_DEFINING = (
    "C",
    "nu",
    "epsilon",
    "kernel",
    "gamma",
    "degree",
    "coef0",
    "class_weight",
    "n_centers",
)
#: The defining parameters that a header leaves out when they have these values.
_IMPLIED = {"smoothing": "0.0"}


def checkpointing(task: Task, X: Data, settings: Settings) -> AbstractContextManager[Checkpoint]:
    """Return the context that keeps an exact fit's checkpoint, for data in memory."""

    def hashed(samples: Data) -> str:
        return fingerprint(_as_hashed(samples, settings), task.y, task.weight)

    again = (lambda: hashed(X), lambda: hashed(_as_in_first_release(X, settings)))
    return kept_in_file(task.formulation, settings, hashed(X), *again)


def fingerprint_in_parts(task: Task, X: Data, settings: Settings) -> str:
    """Return a reduced-set fit's fingerprint, whose rows may be too many to convert at once."""
    is_array = isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "biuf"
    X = Streamed(X) if is_array else _as_in_first_release(X, settings)
    if sp.issparse(X):
        X = Dataset(X, task.y, task.weight).only(task.weight > 0).X
    parts = [fingerprint(_as_hashed(rows, settings)) for _, rows in in_parts(X)]
    return fingerprint(parts, task.y, task.weight)


def _as_in_first_release(X: Data, settings: Settings) -> Data:
    """Return the samples as release 0.1.0 passed them to a callable kernel, and so hashed them."""
    kernel = resolve_kernel(settings, 1.0)
    if takes_as_given(kernel):
        with suppress(TypeError, ValueError):  # that release refused them, unless it kept them
            return samples_for(with_numeric_functions(kernel), unwrapped(X))
    return X


def _as_hashed(X: Data, settings: Settings) -> Any:
    """Return the samples in the one form that every release hashes."""
    if settings.kernel == "precomputed":
        return X.astype(np.float64, copy=False)
    if sp.issparse(X) or X.ndim > 1:
        return X
    samples = unwrapped(X)
    if hasattr(samples, "columns"):  # a data frame's own hash depends on its layout in memory
        return [(name, np.asarray(samples[name]).tolist()) for name in samples.columns]
    return samples if len(getattr(samples, "shape", ())) > 1 else as_objects(samples)


@contextmanager
def kept_in_file(
    formulation: Formulation, settings: Settings, data: str, *again: Callable[[], str]
) -> Iterator[Checkpoint]:
    """Open a checkpoint for the data with fingerprint `data`, and write it however the body ends.

    A file with another fingerprint may still be of these data. So `again` computes it in each way
    that an earlier release or another version of Python may have.
    """
    checkpoint = Checkpoint(formulation, settings, data, again)
    checkpoint.write()  # a path that cannot be written should fail now, not in an hour
    try:
        yield checkpoint
    finally:
        checkpoint.write()


def fingerprint(X: Data, *columns: Any) -> str:
    """Return a hash of the data that does not depend on its layout in memory."""
    from joblib.hashing import NumpyHasher  # slow to import, and seldom needed

    class Hasher(NumpyHasher):
        """The hasher of `joblib.hash`, with a choice of the protocol that pickles a dtype."""

        def save(self, value: Any) -> None:
            if isinstance(value, np.dtype):
                self._hash.update(b"_HASHED_DTYPE" + pickle.dumps(value, _protocol.get()))
            else:
                super().save(value)

    if sp.issparse(X):
        X = (X.shape, X.data, X.indices.astype(np.int64), X.indptr.astype(np.int64))
    # The hash of an array depends on its strides, and on whether it is mapped from a file.
    arrays = [np.ascontiguousarray(a) if isinstance(a, np.ndarray) else a for a in (X, *columns)]
    return str(Hasher("sha1").hash([Hasher("sha1").hash(each) for each in arrays]))


def _by_each_protocol(describe: Callable[[], str]) -> Iterator[str]:
    """Yield the result of `describe` under each pickle protocol that a file may have used."""
    for protocol in _PROTOCOLS:
        token = _protocol.set(protocol)
        try:
            description = describe()
        finally:
            _protocol.reset(token)
        yield description


class BetaRecorder(Observer):
    """An observer that keeps each problem's latest β in memory."""

    def __init__(self, numbers: Indices | None = None) -> None:
        """For a part of the data, `numbers` has the number of each row in the whole."""
        self._numbers = numbers
        self.saved: dict[int, SparseBeta] = {}

    def after_round(self, output: int, problem: DualProblem, state: Round) -> None:
        self.follow(output, lambda: self._sparse(problem, state.backend.coefficients()))

    def after_batch(self, outputs: Indices, batch: ProblemBatch) -> None:
        betas = {
            output: self._sparse(problem, problem.start)
            for output, problem in zip(outputs.tolist(), batch.problems(), strict=True)
            if np.isfinite(problem.start).all()  # an overflow would make the file unreadable
        }
        self.keep(betas)

    def _sparse(self, problem: DualProblem, beta: Floats) -> SparseBeta:
        return SparseBeta.of(variable_names(problem, self._numbers), beta)

    def follow(self, output: int, read: Callable[[], SparseBeta]) -> None:
        self.keep({output: read()})

    def keep(self, betas: Mapping[int, SparseBeta]) -> None:
        self.saved.update(betas)


class Checkpoint(BetaRecorder):
    """An observer that writes each problem's β to a file at intervals. It first reads the file."""

    def __init__(
        self,
        formulation: Formulation,
        settings: Settings,
        data: str,
        again: Sequence[Callable[[], str]] = (),
    ) -> None:
        super().__init__()
        self._path = os.path.abspath(settings.checkpoint)
        if os.path.isdir(self._path):
            raise IsADirectoryError(f"checkpoint is the folder {self._path}. Give a file's path.")
        self._interval = float(settings.checkpoint_interval)
        given = vars(formulation) | vars(settings)
        parameters = {name: _stable_text(given[name]) for name in _DEFINING if name in given}
        if formulation.loss_smoothing:
            parameters["smoothing"] = _stable_text(formulation.loss_smoothing)
        self._header = {"estimator": settings.title, **parameters, "data": data}
        if os.path.exists(self._path):
            self.saved = self._read(again, lambda: _stable_text(settings.kernel))
        #: For each thread, the problem that it is solving, and how to read its β.
        self._live: dict[int, tuple[int, Callable[[], SparseBeta]]] = {}
        self._lock = threading.RLock()
        self._due = 0.0

    def follow(self, output: int, read: Callable[[], SparseBeta]) -> None:
        """Record how to read the β that this thread works on, and write the file if it is due."""
        with self._lock:
            if self._live.get(threading.get_ident(), (output,))[0] != output:
                self.let_go()
            self._live[threading.get_ident()] = output, read
            self.keep({})

    def keep(self, betas: Mapping[int, SparseBeta]) -> None:
        """Record these problems' β, and write the file if it is due."""
        with self._lock:
            self.saved.update(betas)
            if time.monotonic() >= self._due:
                self.write()

    def let_go(self) -> None:
        """Read this thread's problem for the last time, so that its backend can be freed."""
        with self._lock:
            if (live := self._live.get(threading.get_ident())) is not None:
                output, read = live
                self.saved[output] = read()
                del self._live[threading.get_ident()]

    def write(self) -> None:
        """Replace the file atomically, with the latest β of every problem."""
        with self._lock:
            self.saved.update((output, read()) for output, read in self._live.values())
            betas = self.saved.values()
            with atomic_write(self._path) as file:
                np.savez(
                    file,
                    format=_FORMAT,
                    header=json.dumps(self._header),
                    problems=np.array(list(self.saved), dtype=np.int64),
                    counts=np.array([len(beta.names) for beta in betas], dtype=np.int64),
                    names=np.concatenate([np.empty(0, np.int64), *(beta.names for beta in betas)]),
                    values=np.concatenate([np.empty(0), *(beta.values for beta in betas)]),
                )
            self._due = time.monotonic() + self._interval

    def _read(
        self, data: Sequence[Callable[[], str]], kernel: Callable[[], str]
    ) -> dict[int, SparseBeta]:
        """Return each problem's β from the file. Raise ValueError if damaged or of another fit.

        `data` and `kernel` recompute those entries of the header, in case they do not match as is.
        """
        cure = "Delete it, or give `checkpoint` another path."
        with open(self._path, "rb") as file:
            try:
                header, saved = _parsed(np.lib.npyio.NpzFile(file))
            except _DAMAGE as error:
                raise ValueError(
                    f"{self._path} is not a maxmargin checkpoint, or is damaged. {cure}"
                ) from error
        for name, own in (_IMPLIED | self._header).items():
            other = (_IMPLIED | header).get(name)
            if name == "kernel":
                other, own = _without_wrapper(str(other)), _without_wrapper(own)
            ways = {"data": data, "kernel": [lambda: _without_wrapper(kernel())]}.get(name, ())
            if other != own and not any(str(other) in _by_each_protocol(way) for way in ways):
                cause = "other data" if name == "data" else f"{name}={other}, not {own}"
                raise ValueError(f"The checkpoint {self._path} is of a fit with {cause}. {cure}")
        return saved


#: What reading a file that is damaged, or is no checkpoint, may raise.
_DAMAGE = (
    *(ValueError, TypeError, KeyError, EOFError, OSError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error),
)


def _parsed(stored: Any) -> tuple[dict[str, str], dict[int, SparseBeta]]:
    """Return the header and each problem's β from an open .npz file, or raise if malformed."""
    names, values = stored["names"].astype(np.int64), stored["values"].astype(np.float64)
    edges = np.cumsum([0, *stored["counts"]])
    whole = names.shape == values.shape == (edges[-1],) and np.isfinite(values).all()
    if str(stored["format"]) != _FORMAT or not whole:
        raise ValueError("unknown format")
    return dict(json.loads(str(stored["header"]))), {
        int(output): SparseBeta(names[start:stop], values[start:stop])
        for output, start, stop in zip(stored["problems"], edges[:-1], edges[1:], strict=True)
    }


def _without_wrapper(kernel: str) -> str:
    """Normalize a kernel's description, so that a function equals its `FromFunction` wrapper."""
    kernel = kernel.replace("raw: 1.0, ", "")  # a parameter of release 0.1.0
    wrapped = re.fullmatch(r"FromFunction\{function: (.*), valid: 0\.0\}", kernel)
    return wrapped[1] if wrapped else kernel


def _stable_text(value: Any) -> str:
    """Describe a parameter by text that is the same in every process. A function gives its name."""
    if value is None or isinstance(value, str):
        return str(value)
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if hasattr(value, "get_params"):
        kind = FromFunction if isinstance(value, FromNumericFunction) else type(value)
        return kind.__name__ + _stable_text(value.get_params(deep=False))
    if isinstance(value, dict):
        items = sorted(f"{_stable_text(key)}: {_stable_text(each)}" for key, each in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_stable_text, value)) + "]"
    if isinstance(value, np.ndarray):
        return fingerprint(value)
    return str(getattr(value, "__qualname__", type(value).__qualname__))
