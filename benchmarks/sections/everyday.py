"""Large, dense, real-valued data, against scikit-learn-intelex in float32."""

from __future__ import annotations

from dataclasses import replace

from benchmarks import probes
from benchmarks.bench import Bench, Race
from benchmarks.contenders import INTELEX_32, OURS
from benchmarks.report import Report, duration, lead, lead_in_words, number
from benchmarks.sections.suite import check_answer
from benchmarks.workloads import EVERYDAY

_TITLE = "Dense, real-valued data, in seconds"
_GOALS = {"fit": 3, "predict": 1}


def run(bench: Bench, report: Report) -> None:
    races: dict[str, list[Race]] = {step: [] for step in _GOALS}
    for name in bench.chosen(EVERYDAY):
        ours = bench.measure(name, bench.job(OURS, name), probes.prediction, probes.violation)
        job = replace(bench.job(INTELEX_32, name), limit=bench.patience)
        rival = bench.measure(name, job, probes.prediction)
        cells = {"workload": name}
        for step, goal in _GOALS.items():
            race = Race(ours, rival, f"{step}_seconds")
            cells[f"{step}, intelex"] = duration(rival, race.quantity)
            cells[f"{step}, {OURS}"] = duration(ours, race.quantity)
            cells[f"{step} speed-up"] = lead(race)
            if race.has_rival:
                races[step].append(race)
                report.target(f"each {step} is at least {goal}× as fast", name, race.lead >= goal)
        report.row(_TITLE, cells | {"test score": number(ours["score"], "{:.4f}")})
        check_answer(report, name, ours)
    if not races["fit"]:
        return
    means = {f"{step} speed-up": lead(*own) for step, own in races.items()}
    report.row(_TITLE, {"workload": "geometric mean", **means})
    report.notes.append(
        "intelex gets float32, and its answers are not checked. `>` marks a fit that was stopped, "
        "and a speed-up that is therefore a lower bound."
    )
    least = min(races["fit"], key=lambda race: race.lead)
    report.headline = (
        f"On large, dense, real-valued data it fits {lead_in_words(*races['fit'])} as fast as "
        f"intelex in float32 (geometric mean; {lead_in_words(least)} at worst)."
    )
