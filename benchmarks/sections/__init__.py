"""The benchmark's sections. Each is a module here with `run(bench, report)`, and a line below."""

SECTIONS = {
    "suite": "fit and predict on the thirteen workloads, against the fastest peer",
    "everyday": "large, dense, real-valued data, against scikit-learn-intelex",
    "profile": "where a fit's time goes, and the gain from a second core",
    "small": "small fits against scikit-learn, and the threads inside a grid search",
    "sweep": "random everyday problems from a seed, and each one on which scikit-learn wins",
    "many": "small problems with many classes or features, against scikit-learn",
    "scale": "all of covtype and Fashion-MNIST, memory, and growth with the rows",
    "large": "millions of rows: exact fits, few centres, SGD, LightGBM and Snap ML",
    "compress": "the accuracy and the speed of compressed models",
    "formulations": "ν, one-class, linear and probability models against scikit-learn",
    "calibration": "the log-loss of each setting of probability, against scikit-learn",
    "kernels": "the cost of composite and Matérn kernels beside RBF",
    "stalls": "BLAS's threads on an idle and a busy machine, and linear fits that are hard to end",
    "tuning": "SVCCV and SVRCV against GridSearchCV",
    "features": "a scale for each feature, beside one γ and gradient boosting",
    "explain": "Shapley values against shap, and the coverage of an interval",
    "tables": "reading a large CSV beside pandas, and the memory of the command's fit",
    "cli": "the command's start-up, and svm-train against LIBSVM",
    "cluster": "Dask workers against two threads, and the cost of a round",
    "gpu": "the suite, covtype and fashion on a GPU, beside cuML or our CPU path",
}
