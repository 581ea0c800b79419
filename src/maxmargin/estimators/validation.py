"""Validates the samples, labels and weights that users pass, and converts them for the solvers."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import assert_all_finite, check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from maxmargin._arrays import (
    CELLS_AT_ONCE,
    Streamed,
    canonical_csr,
    check_structure,
    compressed,
    csr_of_entries,
    filled,
    in_parts,
    is_numeric_frame,
    is_pandas,
    stored_values,
)
from maxmargin._types import Data, Floats, Indices
from maxmargin.formulations.data import numbered
from maxmargin.kernels import Kernel
from maxmargin.kernels.base import sample_form_of, samples_for, takes_objects
from maxmargin.kernels.samples import SampleForm, as_objects, as_table, is_padded, unwrapped

#: Up to this many numbers, testing each for finiteness is quicker than summing them.
_MOST_TESTED_SINGLY = 1 << 13


def check_features(
    estimator: BaseEstimator, X: Any, *, reset: bool, finite: bool = True, convert: bool = True
) -> Data:
    """Return X as a float64 C array or canonical CSR array, without writing to the caller's.

    With `reset`, record the number and names of the features; otherwise check them. Without
    `convert`, an array of real numbers may keep its type and its order.
    """
    if (table := _plainly_valid(estimator, X := on_host(X), reset, finite=finite)) is not None:
        return (
            np.ascontiguousarray(table, np.float64)
            if convert and type(table) is np.ndarray
            else table
        )
    if sp.issparse(X) and X.ndim == 2:
        check_structure(X)
        X = X if X.dtype.kind == "c" else canonical_csr(X)
    try:
        X = validate_data(
            estimator,
            X,
            reset=reset,
            accept_sparse="csr",
            dtype=np.float64,
            order="C",
            ensure_all_finite=finite,
        )
    except ValueError as error:
        if "string" not in str(error).partition("\n")[0]:
            raise
        raise ValueError(
            f"X must hold numbers, and it holds text ({error}). Encode categories with "
            "sklearn.preprocessing.OneHotEncoder. For a list of strings, use a kernel on strings, "
            "such as SVC(kernel=maxmargin.kernels.Spectrum())."
        ) from error
    return X if sp.issparse(X) else np.require(np.asarray(X), requirements="A")


def checked_in_parts(X: Any, check: Callable[[Any], Data]) -> Data:
    """Return `check(X)`, but check a large array part by part and return it as `Streamed`."""
    is_array = type(X) in (np.ndarray, np.memmap) and X.ndim == 2 and X.dtype.kind in "biuf"
    if not is_array or X.size <= CELLS_AT_ONCE or len(X) == 1:
        return check(X)
    for _, rows in in_parts(np.asarray(X)):
        if check(rows).dtype != np.float64:  # a callable kernel takes the array as given
            return check(X)
    return Streamed(X)


def check_samples(
    estimator: BaseEstimator, kernel: Kernel, X: Any, *, reset: bool, fitted: Data = None
) -> Data:
    """Validate X, and return it in the form that the kernel takes.

    In prediction, `fitted` holds the training samples that the kernel will compare X with.
    """
    intake = sample_form_of(kernel)
    X = unwrapped(X) if SampleForm.RAW in intake else on_host(X)
    lenient = intake is SampleForm.LENIENT and not reset
    if lenient and not hasattr(estimator, "n_features_in_"):
        # One batch may look like a table of numbers, though the samples of the fit were none.
        return samples_for(kernel, _listed_like(X, fitted))
    if not takes_objects(kernel, X):
        if lenient and not hasattr(estimator, "feature_names_in_"):
            table = as_table(X, finite=False)
            if is_padded(table) or is_padded(fitted):
                return table
        return check_features(estimator, X, reset=reset, finite=intake is not SampleForm.LENIENT)
    if reset:  # an earlier fit may have been on a table
        vars(estimator).pop("n_features_in_", None)
        vars(estimator).pop("feature_names_in_", None)
    if SampleForm.RAW | SampleForm.STRICT in intake and len(getattr(X, "shape", ())) == 2:
        # The kernel's numeric parts find columns by position, so check their number and names.
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    elif reset and SampleForm.RAW in intake and len(getattr(X, "shape", ())) == 2:
        _record_columns(estimator, X)
    return samples_for(kernel, X)


def _record_columns(estimator: BaseEstimator, X: Any) -> None:
    """Set `n_features_in_` and `feature_names_in_`, only for the user's information.

    As in scikit-learn, a callable kernel is left to accept or refuse new samples.
    """
    estimator.n_features_in_, columns = X.shape[1], getattr(X, "columns", ())
    # pandas is slow to yield its names one by one.
    names = np.asarray(columns).tolist() if is_pandas(X, "DataFrame") else list(columns)
    if names and all(issubclass(kind, str) for kind in set(map(type, names))):
        estimator.feature_names_in_ = np.array(names, dtype=object)


def _listed_like(X: Any, fitted: Data) -> Any:
    """Convert a list of samples to the kind of array that holds the `fitted` samples."""
    if not (isinstance(X, list | tuple) and isinstance(fitted, np.ndarray)):
        return X
    return as_objects(X) if fitted.ndim == 1 else np.asarray(X)


def check_gram(estimator: BaseEstimator, X: Any, *, reset: bool) -> Floats:
    """Validate a precomputed kernel matrix. It may fill the memory, so float32 stays float32.

    With `reset` its values are not read: the fit's own pass refuses any that is not finite.
    """
    if sp.issparse(X):
        raise TypeError("Sparse precomputed kernels are not supported. Pass X.toarray().")
    X = on_host(X)
    table = _plainly_valid(estimator, X, reset, finite=not reset)
    if table is None or table.dtype.char not in "fd" or not table.dtype.isnative:
        table = validate_data(
            estimator, X, reset=reset, dtype=[np.float64, np.float32], ensure_all_finite=not reset
        )
    X = table
    if reset and X.shape[0] != X.shape[1]:
        assert_all_finite(X, input_name="X")  # scikit-learn's checks expect this error first
        raise ValueError(
            f"Precomputed matrix must be a square matrix, and this one is {X.shape[0]}x"
            f"{X.shape[1]}. Pass the kernel's values between all pairs of training rows."
        )
    return np.asarray(X)


def _plainly_valid(estimator: BaseEstimator, X: Any, reset: bool, *, finite: bool) -> Data | None:
    """Return the numbers of X if it is plainly valid: finite, and with the columns expected.

    Return None if scikit-learn's general check must decide, which words the errors and warnings,
    and takes longer than a small fit. With `reset`, record the number and names of the features.
    """
    table, names = _numbers_and_names(X)
    if (
        table is None
        or 0 in table.shape
        or (finite and not _is_plainly_finite(stored_values(table)))
    ):
        return None
    state = vars(estimator)
    if reset:
        if names is not None and (set(map(type, names)) != {str} or len(set(names)) < len(names)):
            return None
        state["n_features_in_"] = table.shape[1]
        state.pop("feature_names_in_", None)
        if names is not None:
            state["feature_names_in_"] = np.array(names, dtype=object)
        return table
    known = getattr(estimator, "feature_names_in_", None)
    is_alike = names == (None if known is None else np.asarray(known).tolist())
    return table if is_alike and table.shape[1] == state.get("n_features_in_") else None


def _numbers_and_names(X: Any) -> tuple[Data | None, list[Any] | None]:
    """Return the numbers of an array, a sparse matrix or a pandas frame, and a frame's names.

    The numbers are None for anything else, or if they are not all of NumPy's real types.
    """
    names = None
    if type(X) is not np.ndarray and is_numeric_frame(X):
        X, columns = X.to_numpy(), X.columns
        is_numbered = columns.dtype.kind == "i" and columns.is_unique
        names = None if is_numbered else np.asarray(columns).tolist()
    if type(X) is np.ndarray:
        return X if X.ndim == 2 and _is_real(X) else None, names
    if not (sp.issparse(X) and X.ndim == 2 and X.dtype.kind != "c"):
        return None, None
    check_structure(X)
    return canonical_csr(X), None


def _is_real(values: np.ndarray) -> bool:
    """Return whether an array holds aligned real numbers, within the range of float64."""
    return values.dtype.kind in "biuf" and values.itemsize <= 8 and values.flags.aligned


def _is_plainly_finite(values: np.ndarray) -> bool:
    """Return whether real numbers are finite. Many are summed, which takes no memory."""
    if values.dtype.kind != "f":
        return True
    if values.size <= _MOST_TESTED_SINGLY:
        return bool(np.count_nonzero(np.isfinite(values)) == values.size)
    return math.isfinite(np.einsum("ij->" if values.ndim == 2 else "i->", values))


def _plain_vector(values: Any) -> np.ndarray | None:
    """Return a vector or a pandas series of finite numbers as an array, and otherwise None."""
    if is_pandas(values, "Series") and isinstance(values.dtype, np.dtype):
        values = values.to_numpy()
    is_vector = type(values) is np.ndarray and values.ndim == 1 and len(values) > 0
    return values if is_vector and _is_real(values) and _is_plainly_finite(values) else None


def _check_length(y: Any, n_rows: int) -> None:
    if len(y) != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows} rows "
            f"and y has {len(y)}. Give one target for each row."
        )


def require_targets(y: Any) -> None:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")


def check_labels(y: Any, n_rows: int) -> tuple[np.ndarray, Indices]:
    """Validate class labels. Return the sorted classes, and each row's index among them."""
    require_targets(y)
    is_discrete = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuU"
    if not is_discrete and (plain := _plain_vector(y)) is not None and _are_plainly_classes(plain):
        y = plain
    elif not is_discrete:
        y = column_or_1d(y, warn=True)
        if y.dtype == object and any(label is None or label != label for label in y):
            raise ValueError("Input y contains NaN or None. Drop the rows that have no label.")
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
    _check_length(y, n_rows)
    return numbered(y)


def _are_plainly_classes(values: np.ndarray) -> bool:
    """Return whether finite numbers are small integers that repeat, so that no warning is due."""
    distinct = np.unique(values).tolist()
    are_whole = all(value == int(value) and abs(value) < 2**31 for value in distinct)
    return are_whole and 2 * len(distinct) <= len(values)


def check_targets(y: Any, n_rows: int, *, several: bool = False) -> Floats:
    """Return finite regression targets: a vector, or with `several` a column for each target."""
    require_targets(y)
    if (plain := _plain_vector(y)) is not None:
        y = np.asarray(plain, np.float64)
    else:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        if y.ndim != 1 and not (several and y.shape[1] > 1):
            y = column_or_1d(y, warn=True)
    _check_length(y, n_rows)
    return y


def check_weights(sample_weight: Any, n_rows: int, first_row: int = 0) -> Floats:
    """Return one finite, non-negative weight for each row. Errors count rows from `first_row`."""
    if sample_weight is None:
        return filled(n_rows, 1.0)
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    if (weights := _plain_vector(sample_weight)) is None:
        weights = check_array(
            sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
        )
    weights = np.ascontiguousarray(weights, np.float64)
    if weights.shape != (n_rows,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, and X has {n_rows} rows. "
            "Give one weight for each row."
        )
    if weights[weights.argmin()] < 0:
        raise ValueError(
            f"sample_weight is negative in row {first_row + int(weights.argmin())}. "
            "Use a weight of 0 to leave a row out."
        )
    if not np.count_nonzero(weights):
        raise ValueError("Every sample weight is zero. Give some rows a positive weight.")
    return weights


def class_numbers(y: Any, n_rows: int, classes: np.ndarray) -> Indices:
    """Return each label's position in `classes`. An unknown label is a ValueError."""
    if y is None or len(y := column_or_1d(y)) != n_rows:
        raise ValueError(f"Give y, with one label for each of the {n_rows} rows of X.")
    numbers = {label: at for at, label in enumerate(classes.tolist())}
    try:
        return np.array([numbers[label] for label in y.tolist()])
    except KeyError as error:
        raise ValueError(
            f"y holds {error}, which the model does not know. Its classes are {list(numbers)}. "
            "Leave out the rows of any other."
        ) from None


def check_output(output: int | None, n_outputs: int) -> int:
    """Validate the index of a class pair or target. None means 0 if there is only one."""
    if output is None and n_outputs == 1:
        return 0
    if not isinstance(output, Integral) or not 0 <= output < n_outputs:
        raise ValueError(
            f"output must name a class pair or target, from 0 to {n_outputs - 1} in the order of "
            f"intercept_; got {output!r}."
        )
    return int(output)


def check_count(name: str, value: Any) -> int:
    """Return the argument `name` as an int, or raise unless it is a positive integer."""
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer; got {value!r}.")
    return int(value)


def as_sparse(matrix: Any) -> Any:
    """Convert to CSR, as an array or a matrix according to scikit-learn's configuration."""
    kind = sp.csr_array if get_config().get("sparse_interface") == "sparray" else sp.csr_matrix
    if type(matrix) is np.ndarray and matrix.ndim == 2 and matrix.dtype == float:
        rows, columns = matrix.nonzero()
        matrix = csr_of_entries([(rows, columns, matrix[rows, columns])], matrix.shape)
    if type(matrix) is sp.csr_array and matrix.ndim == 2:
        return compressed(kind, matrix.data, matrix.indices, matrix.indptr, matrix.shape)
    return kind(matrix)


def on_host(values: Any) -> Any:
    """Return a PyTorch tensor as a NumPy array, and anything else as it is."""
    if type(values) is np.ndarray or not type(values).__module__.startswith("torch"):
        return values
    tensor = values.detach().cpu().to_dense()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
