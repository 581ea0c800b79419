"""Exchange with scikit-learn's fitted SVMs. Parts are copied, and nothing is trained."""

from copy import deepcopy
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_is_fitted

from maxmargin._arrays import canonical_csr, check_structure, dense
from maxmargin._public import public
from maxmargin.estimators.classification import KernelClassifier
from maxmargin.estimators.exchange.import_check import check_import
from maxmargin.estimators.imported import Conventions, adopt_foreign
from maxmargin.estimators.linear import LinearSVC
from maxmargin.estimators.linear_base import LinearMachine
from maxmargin.estimators.linear_regression import LinearSVR
from maxmargin.formats.standard import IMPORTED_TYPES, five_types, standard_kernel, unwrapped

#: The kernel machines, in the order of LIBSVM's flag -s, and then the linear models.
_NAMES = ("SVC", "NuSVC", "OneClassSVM", "SVR", "NuSVR", "LinearSVC", "LinearSVR")
_OURS = dict(zip(_NAMES, (*IMPORTED_TYPES, LinearSVC, LinearSVR), strict=True))
#: Fitted attributes that mean the same in both libraries, where a model has them.
_COMMON = ("classes_", "class_weight_", "n_features_in_", "feature_names_in_", "n_iter_")
_LINEAR = (*_COMMON, "coef_", "intercept_")


@public
def from_sklearn(model: Any) -> Any:
    """A fitted scikit-learn SVM as a maxmargin estimator that predicts what it did.

    Parameters
    ----------
    model : SVC, NuSVC, OneClassSVM, SVR, NuSVR, LinearSVC or LinearSVR of ``sklearn.svm``

    Returns
    -------
    estimator
        With the same parameters, votes and probabilities. Its `certificate_` is None; `certify`
        computes one from the training data.

    Notes
    -----
    Both models are tried on a few rows, since a subclass may predict by more than its attributes.
    Other scores or labels raise a ValueError. Other probabilities are left out, with a warning.
    """
    name = next((name for name in _NAMES if isinstance(model, _their_class(name))), None)
    if name is None:
        raise TypeError(
            f"from_sklearn takes one of sklearn.svm's {', '.join(_NAMES)}, and not a "
            f"{type(model).__module__}.{type(model).__name__}. Of a pipeline, pass the last step; "
            "of a search, its best_estimator_."
        )
    check_is_fitted(model)
    ours = _with_parameters_of(model, _OURS[name]())
    if isinstance(ours, LinearMachine):
        _copy(model, ours, _LINEAR)
        ours.__dict__.update(coef_=ours.coef_.astype(float), certificate_=None)
        ours.intercept_ = ours.intercept_.astype(float) if np.ndim(ours.intercept_) else 0.0
    else:
        _import_machine(model, ours)
    check_import(model, ours)
    return ours


def _import_machine(svm: Any, model: Any) -> None:
    if callable(svm.kernel):
        raise ValueError(
            "A model with a callable kernel cannot be converted. Fit maxmargin's own estimator "
            "with that kernel, or precompute it."
        )
    vectors, size = svm.support_vectors_, len(svm.support_)
    if sp.issparse(vectors):
        check_structure(vectors)
    is_classifier = isinstance(model, KernelClassifier)
    n_support = np.array(svm.n_support_ if is_classifier else [size])
    k = len(svm.classes_) if is_classifier else 2
    dual_coef = np.array(dense(svm.dual_coef_), dtype=float)
    if (
        dual_coef.shape != (k - 1, size)
        or (n_support.sum(), len(svm.intercept_)) != (size, k * (k - 1) // 2)
        or (svm.kernel != "precomputed" and vectors.shape != (size, svm.shape_fit_[1]))
    ):
        raise ValueError(
            "The fitted attributes of this model contradict each other, as when a whole class "
            "has no weight. Fit it again without that class."
        )
    adopt_foreign(
        model,
        gamma=float(svm._gamma),
        shape=svm.shape_fit_,
        support=svm.support_,
        vectors=canonical_csr(vectors.copy()) if sp.issparse(vectors) else np.array(vectors, float),
        dual_coef=dual_coef,
        n_support=n_support,
        offsets=np.array(svm.intercept_, dtype=float),
    )
    _copy(svm, model, _COMMON)
    if is_classifier:
        model.probA_, model.probB_ = svm._probA.copy(), svm._probB.copy()
        model.probability = len(model.probA_) > 0
        model._follow(Conventions(tuple(range(k)), couples_two_classes=True))


@public
def to_sklearn(model: Any) -> Any:
    """A fitted model as a fitted scikit-learn estimator, which needs no maxmargin to predict.

    Parameters
    ----------
    model : SVC, NuSVC, OneClassSVM, SVR, NuSVR, LinearSVC or LinearSVR
        With one of scikit-learn's five kernels, and one target.

    Returns
    -------
    estimator
        Of ``sklearn.svm``, with the same scores. It couples probabilities in its own way.
    """
    model = unwrapped(model, "scikit-learn")
    if isinstance(model, LinearMachine):
        svm = _with_parameters_of(model, _their_class(type(model).__name__)())
        _copy(model, svm, _LINEAR)
        return svm
    svm = _with_parameters_of(model, _their_class(_NAMES[five_types(model, "scikit-learn")])())
    kernel, parameters = standard_kernel(model._model.kernel, "scikit-learn")
    if not isinstance(model.kernel, str):
        svm.set_params(**parameters)
    svm.set_params(kernel=kernel, **{k: v for k, v in parameters.items() if k != "gamma"})
    _copy(model, svm, (*_COMMON, "support_", "shape_fit_", "fit_status_", "intercept_", "offset_"))
    svm._gamma = parameters.get("gamma", 0.0)
    _export_machine(model, svm)
    return svm


def _export_machine(model: Any, svm: Any) -> None:
    vectors, dual_coef = model._model.support_vectors, np.array(dense(model.dual_coef_), order="C")
    rows, size = dual_coef.shape
    svm._sparse = sp.issparse(vectors)
    if svm._sparse:
        if vectors.shape[1] >= 2**31:
            raise ValueError("scikit-learn's SVMs take fewer than 2**31 features. Use save.")
        parts = (
            vectors.data.copy(),
            *(a.astype(np.int32) for a in (vectors.indices, vectors.indptr)),
        )
        svm.support_vectors_ = sp.csr_matrix(parts, shape=vectors.shape)
        # Its predictor reads the stored values as a full table, so the zeros must be stored too.
        parts = dual_coef.ravel(), np.tile(np.arange(size), rows), size * np.arange(rows + 1)
        svm.dual_coef_ = sp.csr_matrix(parts, shape=dual_coef.shape)
    else:
        svm.support_vectors_ = (
            np.array(vectors, order="C") if vectors.ndim == 2 else np.empty((0, 0))
        )
        svm.dual_coef_ = dual_coef
    is_classifier = isinstance(model, KernelClassifier)
    sign = -1 if is_classifier and len(model.classes_) == 2 else 1
    svm._dual_coef_, svm._intercept_ = svm.dual_coef_ * sign, svm.intercept_ * sign
    svm._n_support = model.n_support_.copy() if is_classifier else np.full(2, size, np.int32)
    svm._probA, svm._probB = (np.array(getattr(model, name, [])) for name in ("probA_", "probB_"))
    svm._effective_probability = len(svm._probA) > 0
    if svm._effective_probability:
        svm.probability = True
    order = getattr(getattr(model, "_conventions", None), "order", ())
    if len(order) > 2 and list(order) != sorted(order) and not model.break_ties:
        raise ValueError(
            "This model gives tied votes by the order of the labels in its LIBSVM file, which "
            "scikit-learn cannot do. Set break_ties=True to settle them by the scores."
        )


def _their_class(name: str) -> Any:
    from sklearn import svm  # Slow to import, and needed by nothing else.

    return getattr(svm, name)


def _with_parameters_of(source: Any, target: Any) -> Any:
    # `probability` follows from the fitted state, and scikit-learn warns when it is given.
    names = target.get_params().keys() & source.get_params(deep=False).keys() - {"probability"}
    return target.set_params(**{name: deepcopy(getattr(source, name)) for name in names})


def _copy(source: Any, target: Any, names: tuple[str, ...]) -> None:
    for name in names:
        if hasattr(source, name):
            setattr(target, name, deepcopy(getattr(source, name)))
