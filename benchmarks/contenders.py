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

#: The workloads on which scikit-learn fits faster than intelex.
_SMALL_CLASS_PAIRS = ("letter", "shuttle", "usps-poly")


def likeliest_first(workload: str) -> tuple[str, ...]:
    """Return the peers, the likeliest to fit fastest first, so that the others stop early."""
    if workload in _SMALL_CLASS_PAIRS:
        return SKLEARN, INTELEX_32, INTELEX_64
    return INTELEX_32, INTELEX_64, SKLEARN


def build(contender: str, estimator: str, params: dict[str, Any]) -> Any:
    model = getattr(import_module(CONTENDERS[contender].module), estimator)(**params)
    if contender in PEERS and "cache_size" in model.get_params():
        model.set_params(cache_size=_PEER_CACHE_MEGABYTES)
    return model
