"""All of covtype and of Fashion-MNIST, their memory, and growth with the number of rows."""

from __future__ import annotations

from benchmarks import probes
from benchmarks.bench import Bench
from benchmarks.contenders import OURS
from benchmarks.isolation import Measurement
from benchmarks.report import Report, duration, number, rounded

#: The first rows of covtype from which its growth is measured.
_FEWER_ROWS = (20_000, 50_000)


def run(bench: Bench, report: Report) -> None:
    if bench.chosen(["covtype"]):
        first, *_, whole = (_fit(bench, report, "covtype", rows) for rows in (*_FEWER_ROWS, None))
        claim = "time grows no faster than n × support vectors, within a factor of two"
        report.target(claim, "covtype", _unit_seconds(whole) <= 2 * _unit_seconds(first))
        report.headline = (
            f"It solves all {whole['rows']:,} rows of covtype exactly in "
            f"{whole['fit_seconds']:.0f} seconds."
        )
    if bench.chosen(["fashion"]):
        _fit(bench, report, "fashion")
    report.notes.append(
        "Peak memory is the whole process's, less the caller's arrays. The bound is two float64 "
        "copies of the data, plus `cache_size`, plus 300 MB."
    )


def _fit(bench: Bench, report: Report, name: str, rows: int | None = None) -> Measurement:
    # Every kernel value is computed afresh for this check, which takes minutes on covtype.
    checks = [probes.violation] if bench.verify_all else []
    label = f"{rows:,} rows of {name}" if rows else name
    fit = bench.measure(label, bench.job(OURS, name, rows), probes.score, *checks)
    bound = 2 * fit["data_megabytes"] + fit["cache_megabytes"] + 300
    cells = {
        "workload": name,
        "rows": number(fit["rows"], "{:,}"),
        "fit, s": duration(fit),
        "status": number(fit["status"]),
        **({"KKT violation": number(fit["violation"], "{:.5f}")} if checks else {}),
        "test score": number(fit["score"], "{:.4f}"),
        "support vectors": number(fit["support_vectors"], "{:,}"),
        "ns per row × support vector": rounded(1e9 * _unit_seconds(fit)),
        "peak MB": number(fit["peak_megabytes"], "{:,.0f}"),
        "bound MB": number(bound, "{:,.0f}"),
    }
    report.row("Large problems", cells)
    report.target("the status is optimal", label, fit["status"] == "optimal")
    report.target("memory is within the bound", label, fit["peak_megabytes"] <= bound)
    return fit


def _unit_seconds(fit: Measurement) -> float:
    return fit["fit_seconds"] / (fit["rows"] * fit["support_vectors"])
