"""The summary of a model, as JSON for scripts and as sections of text for people.

It ranks the model's inputs by Shapley importance, by linear weight and by ARD scale.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from maxmargin._arrays import dense
from maxmargin._idioms import printable
from maxmargin._types import Floats
from maxmargin.formats.bundle import Bundle, Search
from maxmargin.formats.size import float32_bytes
from maxmargin.kernels import RBF, Kernel, Linear, OnColumns, Scaled, Sum
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.model import voting
from maxmargin.model.decision_rules import Sphere
from maxmargin.model.fitted import FittedModel, LinearModel
from maxmargin.tables.encode.columns import ClassTarget, NumericTarget
from maxmargin.validation.scores import Evaluation

#: The estimator parameters that a summary lists.
_PARAMETERS = (
    *("C", "nu", "epsilon", "smoothing"),
    *("penalty", "loss", "multi_class", "probability", "tol"),
)
#: The fields of the certificate that a summary lists.
_CERTIFICATE = ("status", "kkt_violation", "primal_objective", "dual_objective", "relative_gap")
#: The displayed names that are not simply the JSON key with spaces.
_TITLES = {
    "r2": "R²",
    "log_loss": "log-loss",
    "roc_auc": "ROC AUC",
    "kkt_violation": "KKT violation",
    "relative_gap": "relative duality gap",
    "outlier_share": "outlier fraction",
    "commonest_class_share": "majority class fraction",
}
#: A number with too many digits to display, such as a gamma in a kernel's repr.
_LONG_NUMBER = re.compile(r"\d+\.\d{7,}(e[+-]\d+)?")
#: The sentence that explains each status of a converged fit.
_MEANINGS = {
    "optimal": "No other coefficients fit this training problem better, to the tolerance.",
    "stationary": "The kernel is not known to be valid, so the gap proves nothing.",
    "approximate": "No other coefficients of these centers fit better, to the tolerance.",
}
#: The sentence that explains the error bound of a compressed model.
_BOUND = "No score moves by more than the distance times √K(x, x), plus the intercept's change."
#: The number of inputs that the text or a chart lists. JSON has them all.
SHOWN = 15
#: The most outputs (classes, class pairs or targets) whose weights are listed.
_MAX_OUTPUTS = 6
#: The width of the text's column of names, which the longest name fits.
_NAME_WIDTH = 25
#: The width of the text's column of scores, which six digits and an exponent fit.
_SCORE_WIDTH = 12


@dataclass(frozen=True)
class Section:
    """A titled part of the summary, with named values and then sentences."""

    title: str
    values: dict[str, Any] = field(default_factory=dict)
    sentences: list[str] = field(default_factory=list)

    def rows(self) -> list[tuple[str, str]]:
        """Return the values as pairs of displayed name and formatted text."""
        return [(title_of(name), _format_value(value)) for name, value in self.values.items()]


def title_of(name: str) -> str:
    """Return the displayed name for a JSON key."""
    return _TITLES.get(name, name.replace("_", " "))


@dataclass(frozen=True)
class Summary:
    """Everything that is reported on a model."""

    bundle: Bundle
    evaluation: Evaluation | None = None
    #: Remarks on the data and on what was done.
    notes: list[str] = field(default_factory=list)
    search: Search | None = None
    #: The scores on shuffled folds, if `evaluation` holds those on the latest rows.
    shuffled: Evaluation | None = None

    def model(self) -> dict[str, Any]:
        """Return the estimator's name, main parameters and sizes."""
        spec, model = self.bundle.spec, self.bundle.fitted
        assert not isinstance(model, Search)
        facts: dict[str, Any] = {"estimator": spec.name}
        if isinstance(model, FittedModel):
            is_given = isinstance(model.kernel, Precomputed)
            facts["kernel"] = "precomputed" if is_given else _describe_kernel(model.kernel)
        # An imported model's file does not say how it was trained.
        if self.certificate() is not None:
            facts |= {k: spec.parameters[k] for k in _PARAMETERS if k in spec.parameters}
            if not facts.get("smoothing"):
                facts.pop("smoothing", None)
            if isinstance(model, FittedModel):
                facts["training_rows"] = model.shape[0]
        if model.schema.width is not None:
            facts["features"] = model.schema.width
        if isinstance(model, FittedModel):
            facts["centers" if model.on_centers else "support_vectors"] = len(model.support)
        return {name: np.asarray(value).item() for name, value in facts.items()}

    def certificate(self) -> dict[str, Any] | None:
        """Return the certificate's main fields, or None if the model has none."""
        certificate = getattr(self.bundle.fitted, "certificate", None)
        return certificate and {name: getattr(certificate, name) for name in _CERTIFICATE}

    def compression(self) -> dict[str, Any] | None:
        """Return how closely a compressed model matches its original, or None for another model."""
        if (found := getattr(self.bundle.fitted, "compression", None)) is None:
            return None
        return {
            "support_vectors_before": found.n_support,
            "float32_bytes": float32_bytes(self.bundle),
            "held_out_rows": found.n_held_out,
            "agreement": found.agreement,
            "score_error": found.error,
            "distance": float(found.distance.max()),
            "intercept_change": float(np.abs(found.intercept_change).max()),
        }

    def has_scales(self) -> bool:
        """Return whether the kernel has a gamma for each feature."""
        return _scales(self.bundle) is not None

    def evaluations(self) -> list[Evaluation]:
        return [each for each in (self.evaluation, self.shuffled) if each]

    def sections(self) -> list[Section]:
        """Return the sections on the data and the model, and last the certificate if it has one."""
        sections = self._description()
        if compression := self.compression():
            sections.append(Section("Compression", compression, [_BOUND]))
        elif certificate := self.certificate():
            sections.append(Section("Certificate", certificate, [_meaning(certificate)]))
        return sections

    def _description(self) -> list[Section]:
        """Return the sections on the data, the notes and the model."""
        encoding = self.bundle.encoding
        sections = [Section("Data", {}, encoding.describe())] if encoding else []
        sections += [Section("Notes", {}, self.notes)] if self.notes else []
        return [*sections, Section("Model", self.model(), _choice(self.bundle))]

    def lines(self, *, in_detail: bool = False) -> Iterator[str]:
        """Yield the summary as lines of text, the scores first. `in_detail` is as for `facts`."""
        *data, model = self._description()
        # Nobody asked an automatic fit for scales, so only `inspect` lists them.
        shown = self._rankings(in_detail) if in_detail or not _is_automatic(self.bundle) else []
        ranked = [Section(each.title, {}, each.lines()) for each in shown]
        sections = [*map(_scores_section, self.evaluations()), model, *ranked, *data]
        if compression := self.compression():
            sections.append(Section("Compression", compression, [_BOUND]))
        for section in sections:
            yield printable(section.title)
            rows = [f"{name:<{_NAME_WIDTH}}{value}" for name, value in section.rows()]
            yield from (f"  {printable(line)}" for line in rows + section.sentences)
        if not compression and (certificate := self.certificate()):
            yield _certificate_line(certificate)

    def facts(self, *, in_detail: bool = False) -> dict[str, Any]:
        """Return the summary as JSON data.

        `in_detail` adds the importance and weights, which can take a moment.
        """
        facts = {
            "model": self.model(),
            "certificate": self.certificate(),
            "encoding": self.bundle.encoding and self.bundle.encoding.to_json(),
            "evaluation": self.evaluation and self.evaluation.facts(),
            "shuffled_evaluation": self.shuffled and self.shuffled.facts(),
            "notes": self.notes,
        }
        if compression := self.compression():
            facts["compression"] = compression
        return facts | {each.key: each.by_name() for each in self._rankings(in_detail)}

    def _rankings(self, in_detail: bool) -> list[Ranking]:
        return rankings(self.bundle) if in_detail else list(filter(None, [_scales(self.bundle)]))


def _scores_section(evaluation: Evaluation) -> Section:
    """Return the section that sets each score beside that of the best constant answer."""
    scores, constants = evaluation.scores(), evaluation.constant_scores()
    scores.pop("commonest_class_share", None)  # It is the constant's accuracy.
    values = {name: _format_value(score) for name, score in scores.items()}
    for name, score in constants.items():
        values[name] = f"{values[name]:<{_SCORE_WIDTH}} a constant: {_format_value(score)}"
    return Section(f"Scores on {evaluation.source}", values | evaluation.sizes())


def _meaning(certificate: dict[str, Any]) -> str:
    """Return the sentence that explains a certificate's status."""
    return _MEANINGS.get(certificate["status"], "The fit stopped short of the optimum.")


def _certificate_line(certificate: dict[str, Any]) -> str:
    """Return the certificate in one line, which explains any status but "optimal"."""
    status, violation = certificate["status"], certificate["kkt_violation"]
    figures = (
        f"KKT violation {violation:.2g}, relative duality gap {certificate['relative_gap']:.2g}"
    )
    return f"Certificate: {status} ({figures})." + f" {_meaning(certificate)}" * (
        status != "optimal"
    )


class _Term(NamedTuple):
    """One summand of a kernel: `factor` times `kernel`, on some columns or on all."""

    kernel: Kernel
    factor: float = 1.0
    columns: Any = None

    @property
    def has_scales(self) -> bool:
        return bool(np.ndim(getattr(self.kernel, "gamma", 0.0)))


def _terms(term: _Term) -> list[_Term]:
    """Split a term into the summands of its kernel."""
    match term.kernel:
        case Sum(k1=first, k2=second):
            return _terms(term._replace(kernel=first)) + _terms(term._replace(kernel=second))
        case Scaled(kernel=inner, factor=factor):
            return _terms(term._replace(kernel=inner, factor=term.factor * factor))
        case OnColumns(kernel=inner, columns=columns) if term.columns is None:
            return _terms(term._replace(kernel=inner, columns=columns))
    return [term]


def _describe_kernel(kernel: Kernel) -> str:
    """Return a one-line description of a kernel, which lists no gammas of single features."""
    terms = _terms(_Term(kernel))
    if not any(term.has_scales for term in terms):
        return " ".join(repr(kernel).split())
    names = (
        f"{each.factor:.2g} * " * (each.factor != 1) + type(each.kernel).__name__ for each in terms
    )
    return f"{' + '.join(names)}, with a gamma for each feature"


def _is_automatic(bundle: Bundle) -> bool:
    return bundle.encoding is not None and bundle.encoding.automatic


def _choice(bundle: Bundle) -> list[str]:
    """Return sentences on what an automatic fit chose, or none for another model."""
    if not _is_automatic(bundle):
        return []
    model, encoding = bundle.fitted, bundle.encoding
    assert encoding is not None
    assert isinstance(model, FittedModel | LinearModel)
    terms = _terms(_Term(model.kernel)) if isinstance(model, FittedModel) else []
    if encoding.target is None:
        kind = "a Gaussian kernel, on features of a common scale"
    elif any(term.has_scales for term in terms):
        kind = "a kernel that has learned how much each feature matters"
    else:
        kind = "a kernel that treats all features alike" if terms else "a linear model"
    sentences = [f"Chosen automatically: {kind}."]
    if linear := [term for term in terms[1:] if isinstance(term.kernel, Linear)]:
        count = len(linear[0].columns)
        sentences.append(
            f"Features that enter linearly, as words and rare categories do: {count:,}."
        )
    if isinstance(model, FittedModel) and model.on_centers and model.compression is None:
        sentences.append("It is fitted on a few centers, since an exact fit would take too long.")
    if model.predicts_likeliest:
        sentences.append("It predicts the class with the highest calibrated probability.")
    if encoding.target is None:
        sentences.append("Its threshold was set on held-out rows.")
    return sentences


def _format_value(value: Any) -> str:
    """Format a value for display, with floats rounded to six significant digits."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return "undefined" if np.isnan(value) else f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int) else _LONG_NUMBER.sub(_rounded, str(value))


def _rounded(number: re.Match[str]) -> str:
    """Round a number that `_LONG_NUMBER` matched."""
    return _format_value(float(number[0]))


@dataclass(frozen=True)
class Ranking:
    """One value for each column or feature, with a title and a sentence on its meaning."""

    #: The ranking's key in JSON.
    key: str
    title: str
    meaning: str
    names: list[str]
    #: The values for each output, by the output's name. A single output has the name "".
    values: dict[str, Floats]
    is_logarithmic: bool = False

    def by_name(self) -> dict[str, object]:
        """Return the values by input name for JSON, nested by output if there are several."""
        tables = {
            output: dict(zip(self.names, values.tolist(), strict=True))
            for output, values in self.values.items()
        }
        return {**tables[""]} if "" in tables else {**tables}

    def shown(self) -> list[tuple[str, Floats]]:
        """Return the names and values of the outputs that are displayed."""
        return list(self.values.items())[:_MAX_OUTPUTS]

    def lines(self) -> list[str]:
        """Return the ranking as lines of text, with the largest magnitudes first."""
        lines = [self.meaning]
        for output, values in self.shown():
            lines += [f"For {output}:"] if output else []
            largest = np.argsort(-np.abs(values), kind="stable")[:SHOWN]
            lines += [f"{values[at]:>10.3g}  {self.names[at]}" for at in largest]
        if len(self.names) > SHOWN or len(self.values) > _MAX_OUTPUTS:
            lines.append("'maxmargin inspect --json' gives them all.")
        return lines


def rankings(bundle: Bundle) -> list[Ranking]:
    """Return all the rankings that apply to the model."""
    return [each for each in (_importance(bundle), _weights(bundle), _scales(bundle)) if each]


def _importance(bundle: Bundle) -> Ranking | None:
    """Rank the columns by mean absolute Shapley value, or return None if that is not available."""
    model, encoding, reference = bundle.fitted, bundle.encoding, bundle.reference
    if not (encoding and reference and isinstance(model, FittedModel | LinearModel)):
        return None
    if (importance := reference.importance_for(model, encoding)) is None:
        return None
    values, count = importance
    moved = "the prediction" if isinstance(encoding.target, NumericTarget) else "the score"
    meaning = f"How far each column moves {moved}: its mean |Shapley value| on {count:,} rows."
    title, names = "Shapley importance", encoding.column_names
    return Ranking("importance", title, meaning, names, {"": encoding.unit * values})


def _weights(bundle: Bundle) -> Ranking | None:
    """Rank the features by a linear model's coefficients, or return None for another model."""
    model = bundle.fitted
    if isinstance(model, LinearModel):
        w = np.atleast_2d(dense(model.coef))
    elif isinstance(model, FittedModel) and isinstance(model.kernel, Linear):
        if isinstance(model.decision_rule, Sphere):
            return None
        w = dense(model.expansion.w).T
    else:
        return None
    meaning = "The change in the score when an encoded feature increases by 1."
    if bundle.encoding and isinstance(bundle.encoding.target, NumericTarget):
        w, meaning = bundle.encoding.unit * w, meaning.replace("score", "prediction")
    outputs = [""] if len(w) == 1 else _output_names(bundle, len(w))
    values = dict(zip(outputs, w, strict=True))
    return Ranking("weights", "Weights", meaning, _feature_names(bundle, w.shape[1]), values)


def _output_names(bundle: Bundle, count: int) -> list[str]:
    """Return a name for each of the model's `count` outputs: a target, a class or a class pair."""
    classes, target = (
        getattr(bundle.fitted, "classes", None),
        bundle.encoding and bundle.encoding.target,
    )
    if classes is None:
        return [f"target {at + 1}" for at in range(count)]
    labels = list(map(str, target.decode(classes) if isinstance(target, ClassTarget) else classes))
    if isinstance(bundle.fitted, LinearModel):
        return labels
    return [
        f"{labels[a]} against {labels[b]}" for a, b in zip(*voting.pairs(len(labels)), strict=True)
    ]


def _scales(bundle: Bundle) -> Ranking | None:
    """Rank the features by their gammas in the term where they weigh most, if any term has them."""
    kernel = getattr(bundle.fitted, "kernel", None)
    terms = _terms(_Term(kernel)) if kernel is not None else []
    # Only an automatic fit's columns are known to be positions.
    terms = [t for t in terms if t.has_scales and (t.columns is None or _is_automatic(bundle))]
    if not terms:
        return None
    term = max(terms, key=lambda each: each.factor * np.sum(each.kernel.get_params()["gamma"]))
    gammas = np.asarray(term.kernel.get_params()["gamma"], dtype=float)
    meaning = "Each feature's gamma. The larger it is, the more sensitive the kernel is to it."
    names = _feature_names(bundle, len(gammas))
    features = range(len(gammas)) if term.columns is None else term.columns
    if bundle.encoding and bundle.encoding.warps:  # A warp's range is part of the feature's scale.
        ranges = {warp.feature: np.ptp(warp.levels) for warp in bundle.encoding.warps}
        power = 2 if isinstance(term.kernel, RBF) else 1
        gammas = gammas * np.array([ranges.get(at, 1.0) for at in features]) ** power
        meaning = meaning.replace("gamma.", "gamma, for a range of 1.")
    names = [names[at] for at in features]
    return Ranking("scales", "ARD scales", meaning, names, {"": gammas}, bool(gammas.all()))


def _feature_names(bundle: Bundle, width: int) -> list[str]:
    """Return the names of the model's features, or x0, x1, ... if it has none."""
    assert not isinstance(bundle.fitted, Search)
    if bundle.encoding is not None:
        return bundle.encoding.feature_names
    names = bundle.fitted.schema.names
    return [f"x{at}" for at in range(width)] if names is None else list(map(str, names))
