"""Named by the pickles of imported models in release 0.1.0."""

from maxmargin.estimators.classification import SVC as ImportedSVC
from maxmargin.estimators.classification import NuSVC as ImportedNuSVC
from maxmargin.estimators.novelty import OneClassSVM as ImportedOneClassSVM
from maxmargin.model.voting import Conventions

__all__ = ["Conventions", "ImportedNuSVC", "ImportedOneClassSVM", "ImportedSVC"]
