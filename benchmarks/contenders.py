"""The libraries that are compared, each set up for its best case."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

OURS = "maxmargin"
OURS_AVX2 = "maxmargin-avx2"
SKLEARN = "scikit-learn"
INTELEX_64 = "intelex-float64"
INTELEX_32 = "intelex-float32"
PEERS = (SKLEARN, INTELEX_64, INTELEX_32)

_PEER_CACHE_MEGABYTES = 2000


@dataclass(frozen=True)
class Contender:
    module: str
    dtype: str = "float64"
    environment: dict[str, str] = field(default_factory=dict)


CONTENDERS = {
    OURS: Contender("maxmargin"),
    OURS_AVX2: Contender("maxmargin", environment={"MAXMARGIN_SIMD": "avx2"}),
    SKLEARN: Contender("sklearn.svm"),
    INTELEX_64: Contender("sklearnex.svm"),
    INTELEX_32: Contender("sklearnex.svm", dtype="float32"),
}

# intelex in float32 always runs, as the fastest at predicting. These are the other peers that fit
# within about 1.5 times the fastest's time; on every other workload they are far behind.
_ALSO_CLOSE = {
    INTELEX_64: {"a9a", "ijcnn1", "magic-hard", "california", "casp"},
    SKLEARN: {"letter", "shuttle", "usps-poly"},
}


def close_peers(workload: str) -> list[str]:
    """The peers that may be the fastest on a workload, at fitting or at predicting."""
    return [peer for peer in PEERS if peer == INTELEX_32 or workload in _ALSO_CLOSE[peer]]


def build(contender: str, estimator: str, params: dict[str, Any]) -> Any:
    model = getattr(import_module(CONTENDERS[contender].module), estimator)(**params)
    if contender in PEERS and "cache_size" in model.get_params():
        model.set_params(cache_size=_PEER_CACHE_MEGABYTES)
    return model
