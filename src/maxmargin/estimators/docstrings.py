"""The descriptions of the arguments and attributes that kernel estimators share, written once."""

from __future__ import annotations

import inspect
import textwrap
from typing import TypeVar

from sklearn.base import ClassifierMixin, OutlierMixin

Estimator = TypeVar("Estimator", bound=type)

#: Each entry, here and below, maps a name to its type and its description.
_PARAMETERS = {
    "C": ("float", "The penalty for a unit of slack. ``float('inf')`` is the hard margin."),
    "nu": ("float", "In (0, 1]. Bounds the fraction of margin errors from above."),
    "epsilon": ("float", "The half-width of the tube within which errors cost nothing."),
    "smoothing": (
        "float",
        "Rounds off the loss's kink. A slack s costs s² / (2 smoothing) up to `smoothing`, and "
        "s − smoothing / 2 beyond, times C. For classes, 2 is the modified Huber loss, which gives "
        "better probabilities and more support vectors. In regression it is in the targets' units.",
    ),
    "kernel": (
        "{'linear', 'poly', 'rbf', 'laplacian', 'sigmoid', 'precomputed'}, Kernel or callable",
        "A callable takes two batches of samples, as given, and returns the matrix between them.",
    ),
    "degree": ("int", "The degree of the 'poly' kernel."),
    "gamma": (
        "{'scale', 'auto'} or float",
        "The coefficient of 'rbf', 'laplacian', 'poly' and 'sigmoid'. 'auto' is 1 / n_features, "
        "and 'scale' divides that by the variance of X. For 'laplacian', 'scale' is 1 / the rows' "
        "mean L1 distance from their mean.",
    ),
    "coef0": ("float", "The constant of 'poly' and 'sigmoid'."),
    "shrinking": ("bool", "Whether to set aside the rows that are far from the margin."),
    "probability": (
        "bool or 'calibrated'",
        "Enables `predict_proba`, and changes no prediction. The probabilities match how often "
        "each class occurs, whatever the class weights. 'calibrated' is another name for True.",
    ),
    "tol": ("float", "The largest KKT violation, and a tenth of the largest relative gap."),
    "cache_size": ("float", "Megabytes for kernel rows, used where they are costly to compute."),
    "class_weight": ("dict or 'balanced'", "A factor on the weight of each class's rows."),
    "verbose": ("bool", "Whether to show a progress bar."),
    "max_iter": ("int", "The most SMO iterations and Newton steps for each problem, or -1."),
    "decision_function_shape": ("{'ovr', 'ovo'}", "A score for each class, or for each pair."),
    "break_ties": ("bool", "Whether tied votes go by confidence, and not to the first class."),
    "random_state": ("int or RandomState", "Shuffles the folds that calibrate probabilities."),
    "n_jobs": (
        "int",
        "Threads. None is every usable core, capped by ``OMP_NUM_THREADS``. The model is the "
        "same, bit for bit, for any number.",
    ),
    "max_time": ("float", "Seconds after which the fit returns the model that it has."),
    "warm_start": ("bool", "Whether to start from the last fit. The optimum is the same."),
    "device": ("str", "'cpu', or 'cuda' or 'cuda:1' to use a GPU where that can gain."),
    "checkpoint": ("path", "A file to which the fit writes its state, and from which it resumes."),
    "checkpoint_interval": ("float", "Seconds between checkpoints."),
}

_ATTRIBUTES = {
    "certificate_": ("Certificate", "How close the model is to the optimum."),
    "plan_": ("object", "The path that the fit took. Print it to see the method and its start."),
    "kernel_": ("Kernel", "The kernel of the fit, with a number for every width."),
    "support_": ("ndarray of shape (n_SV,)", "The support vectors' row numbers."),
    "support_vectors_": ("ndarray of shape (n_SV, n_features)", "Sparse if X was."),
    "n_support_": ("ndarray", "The number of support vectors, for each class if there are any."),
    "dual_coef_": (
        "ndarray of shape (n_outputs, n_SV)",
        "The signed multipliers. A classifier has n_classes - 1 rows, as in scikit-learn.",
    ),
    "intercept_": ("ndarray", "The constant term of each class pair or target."),
    "n_iter_": ("int or ndarray", "The iterations for each class pair or target."),
    "fit_status_": ("int", "0 if the fit converged, otherwise 1."),
    "shape_fit_": ("tuple", "The shape of the training data."),
    "n_features_in_": ("int", "Only where X was a table."),
    "feature_names_in_": ("ndarray of shape (n_features,)", "Only where X named its columns."),
}
_CLASSIFIER_ATTRIBUTES = {
    "classes_": ("ndarray of shape (n_classes,)", "The labels that have weight, sorted."),
    "class_weight_": ("ndarray of shape (n_classes,)", "The factor on each class's weight."),
}
_DETECTOR_ATTRIBUTES = {
    "offset_": ("ndarray of shape (1,)", "`score_samples` less `decision_function`.")
}
#: This table and the next add to and override the others, for an estimator with `n_centers`.
_PARAMETERS_ON_CENTERS = {
    "n_centers": (
        "int",
        "At most 16,384. By default about four times the root of the rows, from 250 to 2,000. "
        "Fewer are kept if they span as much.",
    ),
    "C": ("float", "The penalty for a unit of slack. It must be finite."),
    "kernel": (
        "{'linear', 'poly', 'rbf', 'laplacian'}, Kernel or callable",
        "Any valid kernel on numbers. " + _PARAMETERS["kernel"][1],
    ),
    "tol": ("float", "The largest relative gap to the best function that the centers span."),
    "max_iter": (
        "int",
        "The most steps for each problem, or -1. A step reads its rows once or twice.",
    ),
    "random_state": ("int or RandomState", "Draws the centers, and the folds of probabilities."),
    "warm_start": (
        "bool",
        "Whether to start from the last fit, whatever its rows were. Its centers are kept while "
        "they cover the new rows.",
    ),
}
_ATTRIBUTES_ON_CENTERS = {
    "certificate_": ("Certificate", "How close the model is to the best that its centers span."),
    "plan_": ("object", "The path that the fit took. Print it to see the method and its start."),
    "support_vectors_": ("ndarray of shape (n_centers, n_features)", "The centers."),
    "n_support_": ("ndarray of shape (1,)", "The number of centers."),
    "dual_coef_": (
        "ndarray of shape (n_outputs, n_centers)",
        "The centers' coefficients in each class pair or target.",
    ),
    "compression_": ("Compression", "Only on a model from `compress`."),
}


def documented(estimator: Estimator) -> Estimator:
    """Insert the sections Parameters and Attributes into the class's docstring."""
    arguments = inspect.signature(estimator).parameters
    described, attributes = _PARAMETERS, dict(_ATTRIBUTES)
    if "n_centers" in arguments:
        described, attributes = (
            described | _PARAMETERS_ON_CENTERS,
            attributes | _ATTRIBUTES_ON_CENTERS,
        )
        del attributes["support_"]
    parameters = {
        name: (f"{described[name][0]}, default={parameter.default!r}", described[name][1])
        for name, parameter in arguments.items()
    }
    if issubclass(estimator, ClassifierMixin):
        attributes |= _CLASSIFIER_ATTRIBUTES
    if issubclass(estimator, OutlierMixin):
        attributes |= _DETECTOR_ATTRIBUTES
    summary, heading, examples = inspect.cleandoc(estimator.__doc__ or "").partition("Examples\n")
    sections = [_section("Parameters", parameters), _section("Attributes", attributes)]
    estimator.__doc__ = "\n\n".join([summary.strip(), *sections, heading + examples]).strip()
    return estimator


def _section(title: str, entries: dict[str, tuple[str, str]]) -> str:
    """Format one numpydoc section."""
    lines = [title, "-" * len(title)]
    for name, (kind, text) in entries.items():
        lines += [f"{name} : {kind}", textwrap.indent(textwrap.fill(text, 84), "    ")]
    return "\n".join(lines)
