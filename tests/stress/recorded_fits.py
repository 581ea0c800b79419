"""Fits that cover every solve path, to show that a change of the source keeps the results.

    python -m tests.stress.recorded_fits FILE

If FILE does not exist, the scores are recorded in it. Otherwise each fit is compared with its
record, and the exit status is 1 if any bit differs. Record and compare on one machine.
"""

import os
import sys
import tempfile
import warnings
from importlib.util import find_spec

import numpy as np
import scipy.sparse as sp
from sklearn.metrics.pairwise import rbf_kernel

import maxmargin as mm
from maxmargin.kernels import RBF, Laplacian, Matern, Spectrum


def data(n, width=6, classes=2, noise=0.5):
    """With no classes, the target is a number."""
    random = np.random.default_rng(n + width)
    X = random.normal(size=(n, width))
    y = np.sin(2 * X[:, 0]) + X[:, 1] + noise * random.normal(size=n)
    return X, y.argsort().argsort() * classes // n if classes else y


def sparse(n):
    X = sp.random_array((n, 3000), density=0.01, format="csr", rng=0)
    return X, X @ np.random.default_rng(0).normal(size=3000) > 0


def strings():
    letters = np.random.default_rng(0).choice(list("acgt"), (150, 30))
    return np.array(["".join(row) for row in letters], object), letters[:, 0] < "d"


def gram(X, y):
    return rbf_kernel(X), y


def warm():
    X, y = data(3000)
    return mm.SVC(warm_start=True).fit(X, y).set_params(C=3).fit(X, y), X


def resumed():
    X, y = data(3000)
    with tempfile.TemporaryDirectory() as folder:
        model = mm.SVC(checkpoint=os.path.join(folder, "fit"), max_iter=500).fit(X, y)
        return model.set_params(max_iter=-1).fit(X, y), X


def compressed():
    X, y = data(2000, classes=3)
    return mm.compress(mm.SVC().fit(X, y), X, 20, random_state=0), X


def path():
    X, y = data(2500)
    return mm.regularization_path(mm.SVC(), X, y, [0.1, 1, 10]).models[-1], X


def on_cluster(model, X, y):
    import dask.array as da
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=2, threads_per_worker=1, **options):
        return model.fit(da.from_array(X, (len(X) // 4, -1)), y), X


def fit(model, X, y):
    return model.fit(X, y), X


SEEDED = {"random_state": 0}
CALIBRATED = {"probability": True, **SEEDED}
FITS = {
    "batched pairs": lambda: fit(mm.SVC(), *data(600, classes=12)),
    "batched regression": lambda: fit(mm.SVR(), *data(400, classes=0)),
    "batched calibration": lambda: fit(mm.SVC(**CALIBRATED), *data(600, classes=4)),
    "block SMO": lambda: fit(mm.SVC(C=10), *data(9000)),
    "block SMO, regression": lambda: fit(mm.SVR(), *data(5000, classes=0)),
    "block SMO, calibration": lambda: fit(mm.SVC(**CALIBRATED), *data(5000)),
    "class cache": lambda: fit(mm.SVC(), *data(2500, 300, classes=5)),
    "Newton steps": lambda: fit(mm.SVC(C=1e4, gamma=0.3), *data(3000, 3)),
    "low-rank interior point": lambda: fit(mm.SVC(C=1e5, kernel="poly"), *data(4000, 3)),
    "linear kernel, interior point": lambda: fit(mm.SVC(kernel="linear", C=10), *data(5000)),
    "linear kernel, coordinate descent": lambda: fit(mm.SVC(kernel="linear"), *sparse(3000)),
    "start from centers": lambda: fit(mm.SVC(gamma=0.1), *data(70_000, 4, noise=3)),
    "sparse": lambda: fit(mm.SVC(), *sparse(2500)),
    "nu classification": lambda: fit(mm.NuSVC(**CALIBRATED), *data(900, classes=3)),
    "nu regression": lambda: fit(mm.NuSVR(), *data(2500, classes=0)),
    "one class": lambda: fit(mm.OneClassSVM(), *data(3000)),
    "SVDD": lambda: fit(mm.SVDD(), *data(500)),
    "hard margin": lambda: fit(mm.SVC(C=np.inf), *data(300, noise=0)),
    "stopped short": lambda: fit(mm.SVR(kernel="linear", C=1e6, max_iter=5), *data(300, classes=0)),
    "composite": lambda: fit(mm.SVC(kernel=Matern() + RBF() * Laplacian()), *data(2500)),
    "callable": lambda: fit(mm.SVC(kernel=rbf_kernel), *data(500)),
    "precomputed": lambda: fit(mm.SVC(kernel="precomputed"), *gram(*data(500, classes=3))),
    "strings": lambda: fit(mm.SVC(kernel=Spectrum(3)), *strings()),
    "warm start": warm,
    "checkpoint": resumed,
    "C path": path,
    "joint folds": lambda: fit(mm.SVCCV(Cs=[1, 4], gammas=[0.1]), *data(4000, 100)),
    "search, regression": lambda: fit(mm.SVRCV(Cs=[1, 4], gammas=[0.1]), *data(500, classes=0)),
    "ARD": lambda: fit(mm.SVCCV(Cs=[1], per_feature=True), *data(1500, 12, noise=0.1)),
    "linear, batched": lambda: fit(mm.LinearSVC(**SEEDED), *data(300, classes=4)),
    "linear, Newton": lambda: fit(mm.LinearSVC(**SEEDED), *data(40_000, 30)),
    "linear, hinge": lambda: fit(mm.LinearSVC(loss="hinge", C=50, **SEEDED), *data(20_000)),
    "linear, sparse": lambda: fit(mm.LinearSVC(**SEEDED), *sparse(8000)),
    "linear, L1": lambda: fit(mm.LinearSVC(penalty="l1", **SEEDED), *sparse(2000)),
    "Crammer-Singer": lambda: fit(
        mm.LinearSVC(multi_class="crammer_singer", **SEEDED), *data(600, classes=4)
    ),
    "linear regression": lambda: fit(mm.LinearSVR(**SEEDED), *data(20_000, classes=0)),
    "centers, batched": lambda: fit(
        mm.ApproximateSVC(n_centers=30, **SEEDED), *data(900, classes=6)
    ),
    "centers, SMO": lambda: fit(mm.ApproximateSVC(n_centers=30, **SEEDED), *data(900)),
    "centers, Newton": lambda: fit(mm.ApproximateSVC(n_centers=80, **CALIBRATED), *data(30_000)),
    "centers, regression": lambda: fit(
        mm.ApproximateSVR(n_centers=80, **SEEDED), *data(20_000, classes=0)
    ),
    "centers, working sets": lambda: fit(
        mm.ApproximateSVC(n_centers=80, C=100, **SEEDED), *data(20_000, 2, noise=0)
    ),
    "compression": compressed,
}
if find_spec("torch"):
    FITS["PyTorch"] = lambda: fit(mm.SVC(device="torch-cpu"), *data(3000, classes=3))
    # The pairs above are so small that the host solves them.
    FITS["PyTorch, on the device"] = lambda: fit(mm.SVC(device="torch-cpu"), *data(5000, 30))
if find_spec("distributed"):
    FITS["cluster"] = lambda: on_cluster(mm.SVC(), *data(4000, classes=3))
    FITS["cluster, centers"] = lambda: on_cluster(
        mm.ApproximateSVC(n_centers=40, **SEEDED), *data(8000)
    )


def scores(model, X):
    methods = (name for name in ("predict_proba", "decision_function") if hasattr(model, name))
    return getattr(model, next(methods, "predict"))(X[:200])


def main(file):
    warnings.simplefilter("ignore")
    found = {name: scores(*make()) for name, make in FITS.items()}
    if not os.path.exists(file):
        with open(file, "wb") as stream:
            np.savez(stream, **found)
        print(f"Recorded {len(found)} fits.")
        return 0
    recorded = np.load(file)
    for name in sorted(found.keys() - set(recorded)):
        print(f"{name}: not in the record")
        del found[name]
    changed = [name for name in found if not np.array_equal(found[name], recorded[name])]
    for name in changed:
        print(f"{name}: differs by up to {np.abs(found[name] - recorded[name]).max():.3g}")
    print(f"{len(found) - len(changed)} of {len(found)} fits have the same bits.")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
