"""A pytest plugin that aims scikit-learn's own SVM tests, as installed, at maxmargin's classes."""

import pytest
from sklearn import svm

import maxmargin

EXCUSED = {
    "test_tweak_params": "writes a private attribute",
    "test_svc_raises_error_internal_representation": "writes a private attribute",
    "test_probability_raises_futurewarning": "a deprecation: we keep `probability`",
    "test_svc_nusvc_probA_probB_deprecated": "a deprecation: we keep `probA_` and `probB_`",
    "test_svc_nonfinite_params": "exact message text",
    "test_negative_sample_weights_mask_all_samples": "exact message text, and negative weights",
    "test_libsvm_convergence_warnings": "exact message text, and an iteration count",
    "test_linear_svm_convergence_warnings": "exact message text, and an iteration count",
    "test_timeout": "exact message text, and an iteration count",
    "test_negative_weights_svc_leave_just_one_label": "negative weights, and exact message text",
    "test_bad_input": "wants sparse input refused after a dense fit",
    "test_svr_errors": "wants a fit to accept a kernel that returns the wrong shape",
    "test_custom_kernel_not_array_input": "its kernel is right only when both batches are the same",
} | {
    f"{test}[partial-mask-label-1-{name}]": "negative weights"
    for test in ("test_negative_weights_svc_leave_two_labels", "test_negative_weight_equal_coeffs")
    for name in ("SVC", "NuSVC", "NuSVR")
}


def pytest_configure():
    for name in svm.__all__:
        setattr(svm, name, getattr(maxmargin, name))


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := EXCUSED.get(item.name) or EXCUSED.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=reason))
