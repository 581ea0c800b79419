"""The public functions that write and read models: our own format, LIBSVM's, ONNX and C."""

import os
from typing import Any

from sklearn.base import BaseEstimator

from maxmargin._atomic import File
from maxmargin._idioms import public
from maxmargin.estimators.exchange.bundling import (
    AUTOMATIC,
    ESTIMATORS,
    bundle_of,
    estimator_of,
    is_ours,
    kind_of,
)
from maxmargin.estimators.table_model import TableModel
from maxmargin.estimators.wrappers import unwrap
from maxmargin.formats.exportable import not_a_predictor
from maxmargin.formats.libsvm import no_counterpart, read_libsvm_bundle, write_libsvm_bundle
from maxmargin.formats.onnx_export import export_onnx
from maxmargin.formats.saved.files import read_bundle, write_bundle


@public
def save(model: BaseEstimator | TableModel, file: File) -> None:
    """Save a fitted model, so that `load` gives one that predicts the same bits.

    Parameters
    ----------
    model : estimator
        Any fitted estimator or transformer of maxmargin whose kernel is not a Python function.
        Or a pipeline of scikit-learn's four per-column scalers that ends in one.
    file : path or binary file
        A path is replaced atomically: after any failure the old file is still there.

    Examples
    --------
    >>> import io
    >>> from maxmargin import SVC, load, save
    >>> file = io.BytesIO()
    >>> save(SVC().fit([[0], [1]], ["no", "yes"]), file)
    >>> load(io.BytesIO(file.getvalue())).predict([[0.9]]).tolist()
    ['yes']
    """
    inner = model.estimator if isinstance(model, TableModel) else model
    estimator = unwrap(inner, searches=False).estimator
    # A subclass may predict by more than a file can hold.
    if type(estimator) not in (*ESTIMATORS.values(), *AUTOMATIC.values()):
        raise TypeError(
            f"A {kind_of(estimator)} cannot be saved, only maxmargin's own estimators. Convert a "
            "scikit-learn SVM with from_sklearn."
        )
    write_bundle(bundle_of(model), file, estimator_of)


@public
def load(file: File) -> BaseEstimator | TableModel:
    """Load a saved model. No code in the file is ever run.

    Parameters
    ----------
    file : path or binary file

    Returns
    -------
    estimator
        Set to predict on the CPU. For a file from ``maxmargin fit``, a `TableModel`, which
        takes a data frame with the original columns.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, inconsistent or of a newer format.
    """
    return read_bundle(file, estimator_of)


@public
def to_libsvm(model: BaseEstimator | TableModel, file: File) -> None:
    """Write a model that LIBSVM's ``svm-predict`` reads. Column j becomes feature index j + 1.

    A model from `from_libsvm` keeps its file's indices, order of labels and data for probabilities.

    Parameters
    ----------
    model : SVC, NuSVC, OneClassSVM, SVR or NuSVR
        Fitted, with one of LIBSVM's five kernels, one target, and whole numbers for labels.
    file : path or binary file
        A path is replaced atomically.
    """
    if not is_ours(model):
        raise no_counterpart(kind_of(model), "LIBSVM")
    write_libsvm_bundle(bundle_of(model), file)


@public
def from_libsvm(file: File, *, n_features: int | None = None) -> BaseEstimator:
    """Read a LIBSVM model file, as an estimator that predicts what ``svm-predict`` does.

    Feature index j is column j − 1, or column j if a support vector uses index 0.

    Parameters
    ----------
    file : path or binary file
    n_features : int, optional
        The number of columns that the data have, or of training samples for a precomputed kernel.
        The file does not say, so the default is as many as its support vectors use.

    Returns
    -------
    SVC, NuSVC, OneClassSVM, SVR or NuSVR
        Its `certificate_` is None. The file does not record C, ν or ε, which keep their defaults.
    """
    return estimator_of(read_libsvm_bundle(file, n_features))


@public
def to_onnx(
    model: BaseEstimator | TableModel, file: File | None = None, *, input_dtype: Any = "float64"
) -> Any:
    """Export a fitted model as an ONNX graph that computes in float64.

    The input "X" has the shape (n_samples, n_features). A model that encodes a table's columns
    has one input for each column in its place. The outputs are "prediction", as from `predict`, and
    where the model has them "scores" and "probabilities", as from `decision_function` and
    `predict_proba`.

    Parameters
    ----------
    model : estimator
        A classifier, regressor or novelty detector of maxmargin, with a kernel on numbers. Or a
        pipeline of scikit-learn's four per-column scalers that ends in one.
    file : path or binary file, optional
        Where to write the graph as well. A path is replaced atomically.
    input_dtype : float64 or float32, default="float64"
        The type of the numbers that the graph takes.

    Returns
    -------
    onnx.ModelProto
    """
    if not is_ours(last := unwrap(model, searches=False).estimator):
        raise not_a_predictor(kind_of(last), "ONNX")
    return export_onnx(bundle_of(model), file, input_dtype)


@public
def to_c(
    model: BaseEstimator | TableModel, file: str | os.PathLike[str], *, dtype: Any = "float64"
) -> None:
    """Export a fitted model as a C99 file and its header, which need only ``math.h``.

    For the file name.c, ``name_scores`` gives what `decision_function` does for one row, or a
    regressor's prediction. Where the model has them, ``name_label`` and ``name_probabilities`` give
    what `predict` and `predict_proba` do. A model that encodes a table takes a number for each
    column: a category is its position in the header's list, and a missing value is NaN.

    Parameters
    ----------
    model : estimator
        Any that `to_onnx` takes.
    file : path
        It ends in .c, and the header is written beside it. Each is replaced atomically.
    dtype : float64 or float32, default="float64"
        The type of the arguments, of the constants and of all arithmetic.

    Raises
    ------
    FileExistsError
        If a header of that name exists, and is not from an earlier export.
    """
    from maxmargin.formats.c.export import export_c

    if not is_ours(last := unwrap(model, searches=False).estimator):
        raise not_a_predictor(kind_of(last), "C")
    export_c(bundle_of(model), file, dtype)
