"""Fit and predict on the thirteen workloads, against the fastest peer on each."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from benchmarks import machine, probes
from benchmarks.bench import Bench, Race, fastest, mean_lead
from benchmarks.chart import draw_speed
from benchmarks.contenders import INTELEX_32, OURS, OURS_AVX2, PEERS, likeliest_first
from benchmarks.isolation import Measurement
from benchmarks.report import Report, duration, lead, lead_in_words, number
from benchmarks.workloads import SUITE, WORKLOADS

_TITLES = {"fit": "Fit, in seconds", "predict": "Predicting the test rows, in seconds"}
_LEAD_COLUMNS = {OURS: "speed-up", OURS_AVX2: "AVX2 speed-up"}
_MEAN_GOALS = {"fit": 8, "predict": 3}
#: A peer is plainly not the fastest once it has taken this many times the best peer's time,
_MARGIN = 1.2
#: and this much longer, since its first fit also starts its library.
_START_SECONDS = 1

Results = dict[str, Measurement]


def run(bench: Bench, report: Report) -> None:
    ours = [OURS, OURS_AVX2] if machine.instruction_set() == "avx512" else [OURS]
    suite = {}
    for name in bench.chosen(SUITE):
        suite[name] = results = _measure(bench, name, ours)
        for step, title in _TITLES.items():
            report.row(title, {"workload": name} | _times(results, step))
        for contender in results if bench.verify_all else [OURS]:
            cells = {"workload": name, "contender": contender} | _answer(results[contender])
            report.row("The fitted models", cells)
        check_answer(report, name, results[OURS])
        report.target("each fit is at least 2.5× as fast", name, _race(results, "fit").lead >= 2.5)
        report.target("no prediction is slower", name, not _race(results, "predict").lead < 1)
    if suite:
        _summarize(bench, report, suite, ours)


def _measure(bench: Bench, name: str, ours: list[str]) -> Results:
    def measure(contender: str, limit: float | None = None) -> Measurement:
        checks = [probes.violation] if contender == OURS or bench.verify_all else []
        job = replace(bench.job(contender, name), limit=limit)
        return bench.measure(name, job, probes.prediction, *checks)

    results, limit = {contender: measure(contender) for contender in ours}, bench.patience
    for peer in likeliest_first(name):
        # intelex in float32 goes on even where it is behind, as the likeliest to predict fastest.
        results[peer] = found = measure(peer, bench.patience if peer == INTELEX_32 else limit)
        if found.values:
            limit = min(limit, _MARGIN * found["fit_seconds"] + _START_SECONDS)
    return results


def _race(results: Results, step: str, contender: str = OURS) -> Race:
    quantity = f"{step}_seconds"
    return Race(results[contender], fastest([results[peer] for peer in PEERS], quantity), quantity)


def _times(results: Results, step: str) -> dict[str, str]:
    cells = {who: duration(results[who], f"{step}_seconds") for who in PEERS}
    for contender, column in _LEAD_COLUMNS.items():
        if contender in results:
            cells[contender] = duration(results[contender], f"{step}_seconds")
            cells[column] = lead(_race(results, step, contender))
    return cells


def _answer(result: Measurement) -> dict[str, str]:
    return {
        "status": "failed" if result.error else number(result["status"]),
        "KKT violation": number(result["violation"], "{:.5f}"),
        "test score": number(result["score"], "{:.4f}"),
        "support vectors": number(result["support_vectors"], "{:,}"),
        "peak MB": number(result["peak_megabytes"], "{:,.0f}"),
    }


def check_answer(report: Report, name: str, ours: Measurement) -> None:
    report.target("the status is optimal", name, ours["status"] == "optimal")
    report.target("the violation is at most 1.05 × tol", name, ours["violation"] <= 1.05e-3)
    is_close = abs(ours["score"] - WORKLOADS[name].score) <= 0.002
    report.target("the score is within 0.002 of the exact solution's", name, is_close)


def _summarize(bench: Bench, report: Report, suite: dict[str, Results], ours: list[str]) -> None:
    def races(step: str, contender: str = OURS) -> dict[str, Race]:
        every = {name: _race(results, step, contender) for name, results in suite.items()}
        return {name: race for name, race in every.items() if race.has_rival}

    for step, title in _TITLES.items():
        means = {_LEAD_COLUMNS[who]: lead(*races(step, who).values()) for who in ours}
        report.row(title, {"workload": "geometric mean"} | means)
        is_met = mean_lead(*races(step).values()) >= _MEAN_GOALS[step]
        report.target(f"{step} is {_MEAN_GOALS[step]}× as fast", "geometric mean", is_met)
    report.notes.append(
        "Every peer is run on every workload. `>` marks a fit that was stopped, after "
        f"{bench.patience} s or once it was plainly behind another peer's, and a speed-up that is "
        "therefore a lower bound. A stopped peer has no model, so predictions are compared with "
        "the fastest peer whose fit ended. The KKT violation is recomputed in float64. Peak memory "
        "is the whole process's during the fit, less the caller's arrays."
    )
    fits, predictions = races("fit"), races("predict")
    if not fits:
        return
    least = min(fits.values(), key=lambda race: race.lead)
    report.headline = (
        f"On {len(fits)} real workloads and {machine.cores()}, it fits "
        f"**{lead_in_words(*fits.values())} as fast** as the faster of scikit-learn and "
        f"scikit-learn-intelex (geometric mean; {lead_in_words(least)} at worst), its check in "
        f"float64 included. On the {len(predictions)} where a peer's fit ends within "
        f"{bench.patience} seconds, it predicts {lead_in_words(*predictions.values())} as fast."
    )
    caption = (
        "Each bar is against the faster of scikit-learn and scikit-learn-intelex; each heading is "
        f"a geometric mean. > marks a peer that was stopped.\n{machine.description()}"
    )
    panels = {"Fit": fits, "Predict": predictions}
    report.figures["speed.png"] = partial(draw_speed, panels, caption)
