"""What people use where an exact SVM takes too long. Each is imported only in its own process."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

#: Features that are held at once.
_CELLS = 20_000_000


@dataclass
class NystroemSGD:
    """`Nystroem`, and then one pass of averaged SGD in chunks. Two classes, or regression."""

    components: int
    gamma: float
    is_classifier: bool

    def fit(self, X: Any, y: np.ndarray) -> NystroemSGD:
        from sklearn.kernel_approximation import Nystroem
        from sklearn.linear_model import SGDClassifier, SGDRegressor

        self._map = Nystroem(gamma=self.gamma, n_components=self.components, random_state=0)
        self._map.fit(X[:100_000])
        settings = {"alpha": 1 / len(y), "average": True, "random_state": 0}
        if self.is_classifier:
            self._linear, options = SGDClassifier(**settings), {"classes": [0, 1]}
        else:
            self._linear, options = SGDRegressor(loss="epsilon_insensitive", **settings), {}
            # The best of five schedules on a smaller earth. The default leaves it far behind.
            self._linear.set_params(learning_rate="constant", eta0=0.3)
        for part in self._parts(X):
            self._linear.partial_fit(self._map.transform(X[part]), y[part], **options)
        return self

    def predict(self, X: Any) -> np.ndarray:
        parts = [self._linear.predict(self._map.transform(X[part])) for part in self._parts(X)]
        return np.concatenate(parts)

    def _parts(self, X: Any) -> list[slice]:
        step = _CELLS // self.components
        return [slice(start, start + step) for start in range(0, len(X), step)]


def lightgbm() -> Any:
    from lightgbm import LGBMClassifier

    return LGBMClassifier(n_estimators=300, num_leaves=63, n_jobs=2, verbose=-1)


def snap_ml(gamma: float) -> Any:
    from snapml import SupportVectorMachine

    return SupportVectorMachine(kernel="rbf", gamma=gamma, n_components=1000, n_jobs=2)
