"""Read handwritten digits with maxmargin and with scikit-learn, and compare the two."""

from time import perf_counter

import numpy as np
from scipy.ndimage import shift
from sklearn import svm
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import maxmargin


def with_shifted_copies(X, y):
    """Each 8 x 8 image, and its copies moved by a pixel in all eight directions."""
    images = X.reshape(-1, 8, 8)
    steps = (-1, 0, 1)
    copies = [shift(images, (0, down, right), order=0) for down in steps for right in steps]
    return np.concatenate(copies).reshape(-1, 64), np.tile(y, len(copies))


def timed(function, *arguments):
    start = perf_counter()
    return function(*arguments), perf_counter() - start


def main():
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X / 16, y, stratify=y, random_state=0)
    X_train, y_train = with_shifted_copies(X_train, y_train)
    print(f"SVC(C=10) on {len(X_train):,} images of digits, tested on {len(X_test)} others\n")

    ours = maxmargin.SVC(C=10)
    print(f"{'':14}{'accuracy':>9}{'support vectors':>17}{'fit':>10}{'predict':>11}")
    for name, model in (("maxmargin", ours), ("scikit-learn", svm.SVC(C=10))):
        _, fitting = timed(model.fit, X_train, y_train)
        predicted, predicting = timed(model.predict, X_test)
        print(
            f"{name:14}{np.mean(predicted == y_test):9.4f}{len(model.support_):17,}"
            f"{fitting:8.2f} s{1000 * predicting:8.0f} ms"
        )
    print(f"\n{ours.certificate_}")


if __name__ == "__main__":
    main()
