"""Exchange with LIBSVM's model files."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import canonical_csr, dense
from maxmargin._atomic import File
from maxmargin._public import public
from maxmargin._types import Data, Floats, Indices
from maxmargin.estimators.imported import (
    Conventions,
    adopt_foreign,
    reordered_pairs,
)
from maxmargin.formats.libsvm.text import (
    SVM_TYPES,
    LibsvmModel,
    read_libsvm_model,
    write_libsvm_model,
)
from maxmargin.formats.standard import IMPORTED_TYPES, five_types, standard_kernel, unwrapped
from maxmargin.tables import limits
from maxmargin.tables.read.libsvm_data import (
    LibsvmData,
    precomputed_kernel,
    select_features,
    used_indices,
)

_ESTIMATORS = dict(zip(SVM_TYPES, IMPORTED_TYPES, strict=True))


@public
def to_libsvm(model: Any, file: File) -> None:
    """Write a model that LIBSVM's ``svm-predict`` reads. Column j becomes feature index j + 1.

    Parameters
    ----------
    model : SVC, NuSVC, OneClassSVM, SVR or NuSVR
        Fitted, with one of LIBSVM's five kernels, one target, and whole numbers for labels.
    file : path or binary file
        A path is replaced atomically.
    """
    write_libsvm_model(libsvm_record(model), file)


@public
def from_libsvm(file: File, *, n_features: int | None = None) -> Any:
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
    record = read_libsvm_model(file)
    vectors = record.vectors
    first = 0 if (vectors.indices == 0).any() else 1
    is_precomputed = record.kernel_type == "precomputed"
    least = int(vectors.data.max(initial=1)) if is_precomputed else max(vectors.shape[1] - first, 1)
    width = least if n_features is None else n_features
    if not isinstance(width, Integral) or width < least:
        raise ValueError(f"n_features must be an integer of at least {least}, not {width!r}.")
    shape = vectors.shape[0], int(width)
    if not is_precomputed:
        vectors = sp.csr_array((vectors.data, vectors.indices - first, vectors.indptr), shape)
    return _estimator(replace(record, vectors=vectors), shape[1])


def libsvm_record(
    model: Any, *, label_order: Any = None, indices: Indices | None = None
) -> LibsvmModel:
    """`model` in LIBSVM's terms.

    `label_order` is the labels as the file is to list them. `indices` is each column's feature
    index, or for a precomputed kernel each training row's serial number; both start at 1.
    """
    model = unwrapped(model, "LIBSVM")
    svm_type = SVM_TYPES[five_types(model, "LIBSVM")]
    name, parameters = standard_kernel(model._model.kernel, "LIBSVM")
    record = LibsvmModel(
        svm_type,
        "polynomial" if name == "poly" else name,
        parameters,
        rho=-model.intercept_,
        coefficients=dense(model.dual_coef_),
        vectors=_indexed_vectors(model._model.support_vectors, indices),
    )
    if not record.is_classifier:
        return record
    if model.break_ties and len(model.classes_) > 2:
        raise ValueError("LIBSVM gives tied votes to the first class. Set break_ties=False.")
    labels = _whole_labels(model.classes_)
    record = replace(
        _flipped_if_binary(record, len(labels)),
        labels=labels,
        n_support=model.n_support_,
        prob_a=model.probA_,
        prob_b=model.probB_,
    )
    if label_order is not None:
        if sorted(label_order) != labels.tolist():
            raise ValueError(f"label_order must list the classes {labels.tolist()}, each once.")
        return _reordered(record, np.searchsorted(labels, label_order))[0]
    conventions = getattr(model, "_conventions", None)
    return _reordered(record, np.array(conventions.order))[0] if conventions else record


def _indexed_vectors(vectors: Data, indices: Indices | None) -> Data:
    if vectors.ndim == 1:
        serials = vectors + 1 if indices is None else indices[vectors]
        return sp.csr_array(serials[:, None].astype(float))
    csr = canonical_csr(vectors)
    columns = csr.indices.astype(np.int64) + 1 if indices is None else indices[csr.indices]
    if (largest := int(columns.max(initial=0))) > limits.MAX_FEATURE_INDEX:
        raise ValueError(f"LIBSVM's feature indices end at {limits.MAX_FEATURE_INDEX:,}. Use save.")
    return sp.csr_array((csr.data, columns, csr.indptr), (csr.shape[0], largest + 1))


def _whole_labels(classes: np.ndarray) -> Indices:
    if (
        classes.dtype.kind not in "biuf"
        or not -(2**31) <= int(classes[0]) < int(classes[-1]) < 2**31
    ):
        raise ValueError(
            f"LIBSVM's labels are 32-bit integers, and this model has {classes[:5].tolist()}. "
            "Fit on labels encoded as integers, or use save or to_onnx."
        )
    return classes.astype(np.int64)


def _flipped_if_binary(record: LibsvmModel, n_classes: int) -> LibsvmModel:
    """With two classes LIBSVM's score favours the first, and ours the second."""
    if n_classes != 2:
        return record
    return replace(record, rho=-record.rho, coefficients=-record.coefficients)


def _reordered(record: LibsvmModel, order: Indices) -> tuple[LibsvmModel, Indices]:
    """The same model with its classes listed in `order`, and each vector's old position."""
    k = len(order)
    places, signs = reordered_pairs(order)
    old_class = np.repeat(np.arange(k), record.n_support)
    new_class = np.argsort(order)[old_class]
    moved = np.argsort(new_class, kind="stable")
    # Row r of a vector's coefficients is against the r-th class other than its own.
    rows = np.arange(k - 1)[:, None]
    own, other = old_class[moved], order[rows + (rows >= new_class[moved])]
    turned = (own < other) != (new_class[moved] <= rows)
    coefficients = record.coefficients[other - (other > own), moved]
    calibrated = len(record.prob_a) > 0
    return replace(
        record,
        rho=record.rho[places] * signs,
        coefficients=np.where(turned, -coefficients, coefficients) + 0.0,
        vectors=record.vectors[moved],
        labels=record.labels[order],
        n_support=record.n_support[order],
        prob_a=record.prob_a[places] if calibrated else record.prob_a,
        prob_b=record.prob_b[places] * signs if calibrated else record.prob_b,
    ), moved


def _estimator(record: LibsvmModel, width: int) -> Any:
    """The estimator of a record whose vectors have the `width` columns of the data to come."""
    kernel = "poly" if record.kernel_type == "polynomial" else record.kernel_type
    model: Any = _ESTIMATORS[record.svm_type](kernel=kernel, **record.kernel_parameters)
    size = record.vectors.shape[0]
    support: Indices = np.arange(size)
    n_support, order = np.array([size]), np.argsort(record.labels)
    if record.is_classifier:
        if len(order) < 2:
            raise ValueError(f"The model has only one class, so it predicts {record.labels[0]}.")
        record, support = _reordered(record, order)
        record, n_support = _flipped_if_binary(record, len(order)), record.n_support
        model.classes_, model.class_weight_ = record.labels, np.full(len(order), np.nan)
        model.probA_, model.probB_ = record.prob_a, record.prob_b
        model.probability = len(record.prob_a) > 0
    vectors = record.vectors
    if kernel == "precomputed":
        size, support = width, vectors.data.astype(np.int64) - 1
    elif 2 * vectors.nnz >= size * width:
        vectors = vectors.toarray()
    adopt_foreign(
        model,
        gamma=record.kernel_parameters.get("gamma", 0.0),
        shape=(size, width),
        support=support,
        vectors=vectors,
        dual_coef=record.coefficients,
        n_support=n_support,
        offsets=-record.rho,
    )
    if record.is_classifier:
        model._follow(Conventions(tuple(np.argsort(order).tolist()), couples_two_classes=False))
    return model


class LibsvmPredictor:
    """Predicts on LIBSVM text of any width, chunk by chunk, as ``svm-predict`` does."""

    def __init__(self, record: LibsvmModel, n_jobs: int | None = None) -> None:
        self.record = record
        if record.kernel_type == "precomputed":
            self._width = int(record.vectors.data.max(initial=1))
        else:
            self._indices = used_indices(record.vectors)
            self._width = len(self._indices) + 1
            record = replace(record, vectors=self._narrowed(record.vectors))
        self.estimator: Any = None
        if len(record.labels) != 1:
            self.estimator = _estimator(record, self._width).set_params(n_jobs=n_jobs)

    def predict(self, data: LibsvmData) -> np.ndarray:
        """Labels by vote, targets, or ±1."""
        if self.estimator is None:
            return np.full(len(data.labels), self.record.labels[0])
        return self.estimator.predict(self._features(data))

    def probabilities(self, data: LibsvmData) -> Floats:
        """Columns in the order of the record's labels. With -b 1, the likeliest is predicted."""
        if self.estimator is None:
            return np.ones((len(data.labels), 1))
        columns = np.searchsorted(self.estimator.classes_, self.record.labels)
        return self.estimator.predict_proba(self._features(data))[:, columns]

    def _features(self, data: LibsvmData) -> Data:
        if self.record.kernel_type == "precomputed":
            return precomputed_kernel(data, self._width)[1]
        return self._narrowed(data.features)

    def _narrowed(self, X: Data) -> Data:
        """The support vectors' features, and one more that has the length of all the others.

        Those add nothing to a dot product, and only their length to a distance.
        """
        others = ~np.isin(X.indices, self._indices)
        rows = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
        rest = np.zeros(X.shape[0])
        np.hypot.at(rest, rows[others], X.data[others])
        return sp.hstack([select_features(X, self._indices), sp.csr_array(rest[:, None])], "csr")
