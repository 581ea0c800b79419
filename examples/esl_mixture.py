"""Reproduces Figures 12.2 and 12.3 of The Elements of Statistical Learning.

    python examples/esl_mixture.py DATA_FOLDER [--figure esl_mixture.png]

The folder holds esl_mixture.npz: the book's 200 training rows, and a lattice `X_test` with the
density (`marginal`) and the probability of class 1 (`prob`) at each of its points.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from maxmargin import SVC
from maxmargin.kernels import RBF, Linear, Polynomial
from maxmargin.plots import plot_boundary

# Each with the book's training and test error.
MODELS = {
    "linear, C = 10,000": (SVC(kernel=Linear(), C=10_000), 0.270, 0.288),
    "linear, C = 0.01": (SVC(kernel=Linear(), C=0.01), 0.26, 0.30),
    "degree 4, C = 1": (SVC(kernel=Polynomial(degree=4, gamma=1, coef0=1)), 0.180, 0.245),
    "RBF, γ = 1, C = 1": (SVC(kernel=RBF(gamma=1)), 0.160, 0.218),
}


def reproduce(folder, figure_path):
    """Draws the figure, and returns each model's training and test error."""
    data = np.load(Path(folder) / "esl_mixture.npz")
    X, y, lattice, prob = data["X_train"], data["y_train"], data["X_test"], data["prob"]
    figure, axes = plt.subplots(2, 2, figsize=(9, 8), layout="constrained")
    errors = {}
    for ax, (name, (model, _, _)) in zip(axes.flat, MODELS.items(), strict=True):
        model.fit(X, y)
        training = 1 - model.score(X, y)
        # The distribution is known, so the test error is an integral and needs no sample.
        test = data["marginal"] @ np.where(model.predict(lattice) == 1, 1 - prob, prob)
        errors[name] = training, test

        plot_boundary(model, X, y, ax=ax)
        ax.autoscale(False)
        ax.tricontour(*lattice.T, prob, [0.5], colors="purple", linestyles=":")
        ax.set_title(f"{name}: training {training:.3f}, test {test:.3f}", fontsize="medium")
    figure.supxlabel("Solid: the boundary. Dashed: the margins. Dotted: the Bayes boundary.")
    figure.savefig(figure_path, dpi=90)
    plt.close(figure)
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the folder that holds esl_mixture.npz")
    parser.add_argument("--figure", default="esl_mixture.png", help="where to save the figure")
    arguments = parser.parse_args()
    if not (arguments.folder / "esl_mixture.npz").is_file():
        parser.error(f"{arguments.folder} does not hold esl_mixture.npz")

    print(f"{'model':<20} training (book)   test (book)   status")
    for name, (training, test) in reproduce(arguments.folder, arguments.figure).items():
        model, book_training, book_test = MODELS[name]
        print(
            f"{name:<20} {training:.3f} ({book_training:.3f})   {test:.3f} ({book_test:.3f})   "
            f"{model.certificate_.status}"
        )
