"""The benchmark's sections. Each is a module here with `run(bench, report)`, and a line below."""

#: In the order in which `all` runs them, which is that of their importance.
SECTIONS = {
    "suite": "fit and predict on the thirteen workloads, against the fastest peer",
    "sweep": "random problems for every estimator, kernel and form of input, against scikit-learn",
    "automatic": "AutoSVC and AutoSVR on raw tables, against gradient boosting and CatBoost",
    "everyday": "large, dense, real-valued data, against scikit-learn-intelex",
    "scale": "all of covtype and Fashion-MNIST, memory, and growth with the rows",
    "large": "millions of rows: exact fits, few centers, SGD and LightGBM",
    "cluster": "Dask workers against two threads, and the cost of a round",
    "survey": "every other feature and command, beside what a user would otherwise run",
    "kernels": "other kernels beside RBF, on one-hot tables and on fingerprints",
    "encoding": "one row through a table's encoding, beside the bare model",
    "tuning": "SVCCV and SVRCV: a given grid, the default search, and a scale for each feature",
    "formulations": "large ν, one-class and linear fits, against scikit-learn",
    "profile": "where a fit's time goes, and the gain from a second core",
    "calibration": "the log-loss of probability=True, against scikit-learn",
    "intervals": "the coverage of AutoSVR's prediction intervals",
    "detectors": "AutoOneClassSVM's false alarms, and its AUC beside OneClassSVM's",
    "wide": "AutoSVC on pixels, text and embeddings, and on a million rows with a time limit",
    "compress": "the accuracy and the speed of compressed models",
    "deploy": "one automatic model in Python, ONNX and C: its size, flash and time for a row",
    "files": "the sizes and times of saving, loading and ONNX, beside joblib and skl2onnx",
    "launches": "the launches, waits and memory traffic of a round on a GPU, counted with no card",
    "gpu": "covtype, events, fashion and smaller fits on a GPU, in each form and on the CPU",
}

#: The sections that also write a few sentences of the README.
HEADLINES = ("suite", "sweep", "automatic", "everyday", "scale", "large")
