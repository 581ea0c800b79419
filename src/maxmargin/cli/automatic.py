"""`maxmargin fit` where no flag defines the model, which is the automatic estimators' fit."""

import warnings
from argparse import Namespace
from dataclasses import replace
from functools import partial
from typing import Any

from maxmargin.backends.choice import open_device
from maxmargin.cli.console import UsageError, shows_progress
from maxmargin.cli.estimator_choice import class_weights
from maxmargin.cli.fitting import FitResult, failure_note
from maxmargin.cli.flags import given_parameters
from maxmargin.cli.models import checked
from maxmargin.formats.automatic import bundle_of_fit, evaluation_of, on_latest_rows, sparing_time
from maxmargin.reports.summary import Summary
from maxmargin.runtime.settings import defaults
from maxmargin.tables.encode.columns import ClassTarget
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.examples import Examples
from maxmargin.tables.training_rows import TrainingRows
from maxmargin.training.automatic.fit import AutomaticFit, AutomaticSettings, fit_automatic
from maxmargin.training.automatic.novelty import fit_automatic_detector

#: What these flags ask for, an automatic classifier always does.
_IMPLIED = ("probability", "break_ties")


def fit_automatically(arguments: Namespace, training: TrainingRows) -> FitResult:
    """Choose and fit the model. Its scores are those on the rows that the choice held out."""
    encoding, settings = training.encoding, _settings(arguments, training.encoding)
    choose = partial(_choose, false_alarm_rate=arguments.false_alarm_rate)
    own = settings if arguments.no_validation else sparing_time(settings, encoding)
    fit = choose(training.examples, encoding, own)

    def validated(summary: Summary) -> Summary:
        if (shuffled := evaluation_of(fit)) is None:
            summary.notes.append("No validation, since the rows are too few to hold any out.")
            return summary
        try:
            bundle, latest = on_latest_rows(summary.bundle, fit, choose, settings)
        except ValueError as error:
            summary.notes.append(failure_note("No validation on the latest rows", error))
            bundle, latest = summary.bundle, None
        evaluation = latest or shuffled
        return replace(summary, bundle=bundle, evaluation=evaluation, shuffled=latest and shuffled)

    summary = Summary(bundle_of_fit(fit, training, arguments.seed), notes=training.notes)
    if arguments.per_feature and not summary.has_scales():
        summary.notes.append("Kept one scale, since a scale for each feature did not pay.")
    if settings.device != "cpu" and (plan := fit.model.diagnostics.plan) and plan.device == "cpu":
        why = plan.why_on_host or "it has no solver on a GPU"
        summary.notes.append(f"The chosen model was fitted on the CPU, since {why}.")
    return FitResult(summary, validated)


def _choose(
    examples: Examples,
    encoding: TableEncoding,
    settings: AutomaticSettings,
    false_alarm_rate: float | None,
) -> AutomaticFit:
    """Run the task's automatic fit, and warn as its estimator would if that stops short."""
    if encoding.target is None:
        rate = [] if false_alarm_rate is None else [false_alarm_rate]
        fit = fit_automatic_detector(examples, encoding, settings, *rate)
    else:
        fit = fit_automatic(examples, encoding, settings)
    if fit.shortfall:
        warnings.warn(fit.shortfall, stacklevel=1)
    return fit


def _settings(arguments: Namespace, encoding: TableEncoding) -> AutomaticSettings:
    """Return the settings that the flags give, or raise for a flag that does not suit the task."""
    target, given = encoding.target, given_parameters(arguments)
    name = "SVC" if isinstance(target, ClassTarget) else "SVR" if target else "OneClassSVM"
    if isinstance(target, ClassTarget) and "class_weight" in given:
        given["class_weight"] = class_weights(given["class_weight"], target)
    checked(name, defaults(name), given)
    if given.get("device", "cpu") != "cpu":
        open_device(given["device"])  # A missing one is an error, whichever model is chosen.
    settings: dict[str, Any] = {key: given[key] for key in given if key not in _IMPLIED}
    if arguments.scoring:
        from maxmargin.cli.tuning import scorer_for

        if target is None:
            raise UsageError("--scoring needs a target, and a detector has none; leave it out")
        settings["scorer"] = scorer_for(arguments.scoring, target)
    return AutomaticSettings(seed=arguments.seed, verbose=shows_progress(), **settings)
