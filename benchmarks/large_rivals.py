"""What people use where an exact SVM takes too long. Each is imported only in its own process."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

#: Features that are held at once.
_CELLS = 20_000_000


@dataclass
class NystroemSGD:
    """`Nystroem`, and then one pass of averaged SGD in chunks, for two classes."""

    components: int
    gamma: float

    def fit(self, X: Any, y: np.ndarray) -> NystroemSGD:
        from sklearn.kernel_approximation import Nystroem
        from sklearn.linear_model import SGDClassifier

        self._map = Nystroem(gamma=self.gamma, n_components=self.components, random_state=0)
        self._map.fit(X[:100_000])
        self._linear = SGDClassifier(alpha=1 / len(y), average=True, random_state=0)
        for part in self._parts(X):
            self._linear.partial_fit(self._map.transform(X[part]), y[part], classes=[0, 1])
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
