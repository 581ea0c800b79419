import json
import math
import os
import subprocess
import time
from functools import partial

import numpy as np
import pytest
from sklearn.datasets import load_iris, make_friedman1
from sklearn.svm import SVC, LinearSVC

from benchmarks import bench as bench_module
from benchmarks import machine
from benchmarks.__main__ import main
from benchmarks.bench import Bench, Race, fastest, geometric_mean
from benchmarks.contenders import INTELEX_32, INTELEX_64, OURS, SKLEARN
from benchmarks.isolation import Measurement, run_isolated
from benchmarks.job import Job, median_seconds
from benchmarks.manual import replace_text
from benchmarks.probes import prediction, violation
from benchmarks.report import Report, lead, lead_in_words, rounded
from benchmarks.sections import SECTIONS, suite
from benchmarks.sections.formulations import linear_objective
from benchmarks.sections.profile import workload_size
from benchmarks.workloads import Data


def marked(section, tables):
    return f"<!-- benchmark: {section} -->\n{tables}\n<!-- end of benchmark -->\n"


def test_the_suite_measures_a_peer_and_survives_missing_data(tmp_path):
    X, y = make_friedman1(200, random_state=0)
    np.savez(tmp_path / "casp.npz", X_train=X, y_train=y, X_test=X, y_test=y)
    folders = [f"--{option}={tmp_path}" for option in ("data", "results", "write")]
    chosen = ["--workloads", "a9a", "casp", "--contenders", SKLEARN, "--verify-all"]
    (tmp_path / "page.md").write_text(marked("suite", "") + marked("suite, headline", "old"))
    assert main(["suite", *folders, *chosen]) == 1

    results = json.loads((tmp_path / "suite.json").read_text())
    found = {entry["label"]: entry for entry in results["measurements"]}
    assert "a9a.npz" in found["a9a, scikit-learn"]["error"]
    casp = found["casp, scikit-learn"]
    assert casp["rows"] == 200
    assert casp["cache_megabytes"] == 2000
    assert 0 < casp["violation"] <= 1.05e-3
    assert casp["score"] > 0.5
    assert results["cases_short_of_target"]["the status is optimal"] == ["a9a", "casp"]
    assert results["tables"][0]["rows"][0][SKLEARN] == "failed"
    page = (tmp_path / "page.md").read_text("utf-8")
    assert "failed" in page
    assert machine.commit() in page
    assert marked("suite, headline", "old") in page


def test_a_stopped_peer_makes_the_lead_a_bound_in_the_table_and_the_readme(tmp_path, monkeypatch):
    # On a9a, ours takes 2 s, and intelex in float32 takes 10 s. On casp no peer ends.
    def pretend(task, environment, timeout):
        job = task.func.__self__
        fit = {OURS: 2, INTELEX_32: 10 if job.estimator == "SVC" else 99}.get(job.contender, 99)
        if job.limit and job.limit < fit:
            return Measurement(is_stopped=True)
        return Measurement({"fit_seconds": fit, "predict_seconds": fit**2})

    monkeypatch.setattr(bench_module, "run_isolated", pretend)
    monkeypatch.setattr(machine, "instruction_set", lambda: "avx2")
    (docs := tmp_path / "docs").mkdir()
    (docs / "page.md").write_text(marked("suite", ""))
    (tmp_path / "README.md").write_text(marked("suite, headline", ""))
    bench = Bench(tmp_path, tmp_path, workloads=["a9a", "casp"], patience=40)
    suite.run(bench, report := Report("suite", bench))
    report.write(docs)

    fits, predictions, _ = json.loads((tmp_path / "suite.json").read_text())["tables"]
    assert [row.get(INTELEX_64) for row in fits["rows"]] == ["> 13.0", "> 40.0", None]
    assert [row["speed-up"] for row in fits["rows"]] == ["5.00×", "> 20.0×", "> 10.0×"]
    assert [row["speed-up"] for row in predictions["rows"]] == ["25.0×", "–", "25.0×"]
    readme = " ".join((tmp_path / "README.md").read_text("utf-8").split())
    assert "**at least 10.0 times as fast**" in readme
    assert "5.0 times at worst" in readme
    assert (docs / "images/speed.png").read_bytes().startswith(b"\x89PNG")


def test_a_bound_is_never_rounded_up_in_a_sentence():
    race = Race(
        Measurement({"fit_seconds": 1}), Measurement({"fit_seconds": 2.99}, is_stopped=True)
    )
    assert (lead(race), lead_in_words(race)) == ("> 2.99×", "at least 2.9 times")


def endless_problem():
    X, y = make_friedman1(1000, random_state=0)
    return Data.without_test_rows(1e3 * X, y)


def test_a_fit_is_stopped_at_its_limit_inside_native_code(tmp_path):
    job = Job(SKLEARN, endless_problem, "SVR", {"kernel": "linear", "C": 1e6}, limit=0.05)
    found = Bench(tmp_path, tmp_path, timeout=60).measure("", job)
    assert found == Measurement({"fit_seconds": 0.05}, is_stopped=True)


def test_all_goes_on_after_a_section_that_fails(tmp_path, monkeypatch, capsys):
    def missing(name):
        raise ImportError(name)

    monkeypatch.setattr("benchmarks.__main__.import_module", missing)
    assert main(["all", f"--data={tmp_path}", f"--results={tmp_path}"]) == 1
    failed = capsys.readouterr().out.rpartition("Failed: ")[2].split()
    assert failed == [section for section in SECTIONS if section != "gpu"]


def test_the_commit_is_named_with_changes_to_the_source_only(tmp_path):
    def git(words):
        return subprocess.check_output(["git", *words.split()], cwd=tmp_path, text=True).strip()

    git("init -q")
    git("-c user.name=a -c user.email=a@example.org commit -q --allow-empty -m First")
    name, commit = f"commit {git('rev-parse --short HEAD')}", machine.commit.__wrapped__
    (tmp_path / "README.md").touch()
    assert commit(tmp_path) == name
    (tmp_path / "CMakeLists.txt").touch()
    assert commit(tmp_path) == f"{name} with changes to its source"


def test_new_tables_replace_only_those_of_their_section(tmp_path):
    def page(tables):
        return (
            f"Before\n{marked('small', 'kept')}{marked('many', tables)}After\n{marked('cli', '')}"
        )

    (tmp_path / "page.md").write_text(page("old"))
    replace_text(tmp_path, "many", "| a \\1 |\n")
    assert (tmp_path / "page.md").read_text() == page("\n| a \\1 |\n")


@pytest.mark.parametrize(
    "page",
    ["", 2 * marked("suite", ""), "<!-- benchmark: suite -->\nProse\n" + marked("many", "")],
    ids=["none", "two", "unclosed"],
)
def test_a_section_without_one_place_in_the_manual_is_refused_at_once(tmp_path, capsys, page):
    (tmp_path / "page.md").write_text(page)
    with pytest.raises(SystemExit):
        main(["suite", *(f"--{option}={tmp_path}" for option in ("data", "results", "write"))])
    assert "<!-- benchmark: suite -->" in capsys.readouterr().err
    assert not (tmp_path / "suite.json").exists()


def test_a_crash_and_a_hang_come_back_as_errors():
    assert "exit code 3" in run_isolated(partial(os._exit, 3), {}).error
    assert "no result" in run_isolated(partial(time.sleep, 60), {}, timeout=0.2).error


def test_measurements_are_shared_within_a_run(tmp_path, monkeypatch):
    runs = []

    def count(task, environment, timeout):
        runs.append(task)
        return Measurement({"run": len(runs)})

    def run_of(bench, contender, *probes, **params):
        return bench.measure("", bench.job(contender, "a9a", **params), *probes)["run"]

    monkeypatch.setattr(bench_module, "run_isolated", count)
    bench = Bench(tmp_path, tmp_path)
    assert run_of(bench, SKLEARN, prediction) == run_of(bench, SKLEARN) == 1
    assert run_of(bench, SKLEARN, violation) == 2
    assert run_of(bench, SKLEARN, C=2) == 3
    assert run_of(bench, OURS) == 4
    assert run_of(Bench(tmp_path, tmp_path), SKLEARN, prediction) == 5


def test_only_short_runs_are_repeated():
    assert median_seconds(iter([1.0, 2.0]).__next__, first=9.0) == 2
    assert median_seconds(iter([]).__next__, first=11.0) == 11


def test_the_rival_is_the_fastest_peer_that_finished():
    peers = [Measurement(error="crash"), Measurement({"t": 3}), Measurement({"t": 2})]
    assert fastest(peers, "t") is peers[2]


def test_a_missing_ratio_spoils_the_mean():
    assert geometric_mean([2, 8]) == pytest.approx(4)
    assert math.isnan(geometric_mean([2, math.nan]))


def test_numbers_keep_three_digits():
    values = [0.012345, 9.996, 1234.5, 0.0, math.nan]
    assert [rounded(value) for value in values] == ["0.0123", "10.0", "1,230", "0", "–"]


def test_a_pass_sums_over_separately_fitted_pairs():
    X, y = load_iris(return_X_y=True)
    X = X + np.random.default_rng(0).normal(0, 0.01, X.shape)
    model = SVC(gamma=1, tol=1e-8)
    expected = sum(100 * len(model.fit(X[y != out], y[y != out]).support_) for out in range(3))
    size = workload_size(model.fit(X, y), Data.without_test_rows(X, y))
    assert size["pass_values"] == expected


@pytest.mark.parametrize(
    ("model", "optimum"),
    # On the points ±1, the primals are w²/2 + 2C(1 − w) and w²/2 + 2C(1 − w)².
    [(SVC(kernel="linear", C=0.25), 3 / 8), (LinearSVC(C=0.25, tol=1e-8), 1 / 4)],
)
def test_linear_objective_matches_the_closed_form(model, optimum):
    data = Data.without_test_rows(np.array([[-1.0], [1.0]]), np.array([0, 1]))
    model.fit(data.X_train, data.y_train)
    assert linear_objective(model, data)["objective"] == pytest.approx(optimum)
