"""All of covtype and of Fashion-MNIST, their memory, and growth with the number of rows."""

from __future__ import annotations

from benchmarks import probes
from benchmarks.bench import Bench, fastest, speed_up
from benchmarks.contenders import OURS
from benchmarks.isolation import Measurement
from benchmarks.report import Report, duration, number, rounded

#: Each workload, what the rival fits instead, and the least speed-up over that.
_LARGE = {"covtype": ("covtype-100k", 1), "fashion": ("fashion", 4)}
_GROWTH_ROWS = (10_000, 20_000, 50_000, 100_000)

BOUND = "The memory bound is two float64 copies of the data, plus `cache_size`, plus 300 MB."


def run(bench: Bench, report: Report) -> None:
    for name in bench.chosen(_LARGE):
        _large(bench, report, name)
    if bench.chosen(["covtype-100k"]):
        _growth(bench, report)
    report.notes.append(f"Peak memory is the whole process's, less the caller's arrays. {BOUND}")


def memory_cells(report: Report, case: str, fit: Measurement) -> dict[str, str]:
    """A fit's peak beside its bound, which is also recorded as a target."""
    bound = 2 * fit["data_megabytes"] + fit["cache_megabytes"] + 300
    report.target("memory is within the bound", case, fit["peak_megabytes"] <= bound)
    return {
        "peak MB": number(fit["peak_megabytes"], "{:,.0f}"),
        "bound MB": number(bound, "{:,.0f}"),
    }


def _large(bench: Bench, report: Report, name: str) -> None:
    yardstick, goal = _LARGE[name]
    # Every kernel value is computed afresh for this check, which takes minutes on covtype.
    checks = [probes.violation] if bench.verify_all else []
    ours = bench.measure(name, bench.job(OURS, name), probes.prediction, *checks)
    peers = {p: bench.measure(yardstick, bench.job(p, yardstick)) for p in bench.peers(yardstick)}
    peer, rival = fastest(peers, "fit_seconds")
    cells = {
        "workload": name,
        "rows": number(ours["rows"], "{:,}"),
        "fit, s": duration(ours),
        "status": number(ours["status"]),
        **({"KKT violation": number(ours["violation"], "{:.5f}")} if checks else {}),
        "test score": number(ours["score"], "{:.4f}"),
        "support vectors": number(ours["support_vectors"], "{:,}"),
        **memory_cells(report, name, ours),
        "rival": peer,
        "its rows": number(rival["rows"], "{:,}"),
        "its fit, s": duration(rival),
    }
    report.row("Large problems", cells)
    report.target("the status is optimal", name, ours["status"] == "optimal")
    claim = f"{name} is fitted at least {goal}× as fast as the rival fits {yardstick}"
    report.target(claim, name, speed_up(ours, rival) >= goal)
    if name == "covtype":
        report.target("the score is at least 0.96", name, ours["score"] >= 0.96)


def _growth(bench: Bench, report: Report) -> None:
    fits = []
    for rows in _GROWTH_ROWS:
        fit = bench.measure(f"{rows:,} rows of covtype", bench.job(OURS, "covtype-100k", rows))
        fits.append(fit)
        cells = {
            "rows": number(fit["rows"], "{:,}"),
            "support vectors": number(fit["support_vectors"], "{:,}"),
            "fit, s": duration(fit),
            "ns per row × support vector": rounded(1e9 * _unit_seconds(fit)),
            "MB added by the fit": number(fit["rise_megabytes"], "{:,.0f}"),
        }
        report.row("Growth on covtype", cells)
    first, last = fits[0], fits[-1]
    claim = "time grows no faster than n × support vectors, within a factor of two"
    report.target(claim, "covtype", _unit_seconds(last) <= 2 * _unit_seconds(first))
    linear = first["rise_megabytes"] * last["rows"] / first["rows"]
    claim = "memory beyond the cache grows linearly, within a factor of two"
    report.target(claim, "covtype", last["rise_megabytes"] <= 2 * linear + last["cache_megabytes"])


def _unit_seconds(fit: Measurement) -> float:
    return fit["fit_seconds"] / (fit["rows"] * fit["support_vectors"])
