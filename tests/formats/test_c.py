"""The export to C. Compilers and Python's own predictions are the oracles."""

import ctypes
import io
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import preprocessing as pre
from sklearn.pipeline import make_pipeline

import maxmargin as mm
from maxmargin import kernels as k
from maxmargin.cli.main import main
from maxmargin.estimators.exchange.bundling import bundle_of, estimator_of
from maxmargin.formats.c.source import Source
from maxmargin.formats.libsvm import libsvm_record
from maxmargin.formats.libsvm_text import write_libsvm_model
from maxmargin.formats.size import float32_bytes
from maxmargin.model.voting import Conventions
from maxmargin.tables.encode.warps import Warp
from tests.formats import models
from tests.formats.compiled import CORTEX_M4, STRICT, STRICTER, answers, library, run, sizes
from tests.formats.test_libsvm_round_trips import DETECTOR

pytestmark = pytest.mark.filterwarnings("ignore:(Filled|Missing|Unseen|Ignored|A false alarm)")

# Each case returns a fitted model, rows for Python, and the same rows for C if they differ.


def on_numbers(model, n_classes=3):
    X, y, new = models.data(model, n_classes)
    return model.fit(X, y), np.vstack([new[:40], X[:3], 0 * X[:1]])


def on_values(model, draw, density, width=70):
    """Fit to rows with this fraction of values from `draw`. Some new rows are near those."""
    rng = np.random.default_rng(0)
    rows = draw(rng, (70, width)) * (rng.random((70, width)) < density)
    X = rows[:50]
    model.fit(sp.csr_array(X) if density < 0.3 else X, rng.integers(0, 3, 50))
    return model, np.vstack([rows[45:], X[:5] + 1e-3, 0 * X[:1]])


def reals(rng, shape):
    return rng.random(shape)


def ones(rng, shape):
    return np.ones(shape)


def far_and_sparse():
    model, new = on_values(mm.SVR(), reals, 0.1)
    new[:, 0] += 1e7
    return model.set_params(gamma=0.5).fit(sp.csr_array(new[::2]), new[::2, 1:].sum(axis=1)), new


def several_targets():
    X, y, new = models.data(mm.SVR())
    return mm.SVR().fit(X, np.c_[y, -y, X[:, 0]]), new


def imported(order):
    X, y, new = models.data(mm.SVC(), len(order))
    model, file = mm.SVC(gamma=3, probability=True, random_state=0).fit(X, y), io.BytesIO()
    write_libsvm_model(libsvm_record(bundle_of(model), label_order=order), file)
    return mm.from_libsvm(io.BytesIO(file.getvalue())), new


def with_rule(n_classes, **changes):
    """Return a classifier whose decision rule has each field changed by a function of the rule."""
    model, _ = on_numbers(mm.SVC(gamma=3, probability=True, random_state=0), n_classes)
    bundle = bundle_of(model)
    rule = bundle.fitted.decision_rule
    rule = replace(rule, **{name: change(rule) for name, change in changes.items()})
    fitted = replace(bundle.fitted, decision_rule=rule)
    return estimator_of(replace(bundle, fitted=fitted)), models.data(model)[2]


def with_tied_votes(order):
    """Return an import whose outputs are exactly 0 far from its support vectors."""
    bundle = bundle_of(imported(order)[0])
    expansion = replace(bundle.fitted.expansion, intercepts=0 * bundle.fitted.expansion.intercepts)
    model = estimator_of(replace(bundle, fitted=replace(bundle.fitted, expansion=expansion)))
    return model, np.vstack([np.full(4, 1e3), models.data(model)[2]])


def compressed():
    model, new = on_numbers(mm.SVC(), 4)
    return mm.compress(model, models.data(model)[2], 8), new


def table(count=90):
    """Return a frame with every kind of column, and gaps in each."""
    rng = np.random.default_rng(0)
    days = pd.date_range("2022-01-01", periods=count, freq="131h")
    frame = pd.DataFrame(
        {
            "size": rng.lognormal(5, 1, count).round(1),
            "color": rng.choice(["red", "grün", None], count),
            "day": days.strftime("%Y-%m-%d"),
            "shape": rng.choice(["round", "flat"], count),
            "age": rng.normal(40, 9, count).round(),
            "at": days.strftime("%H:%M"),
        }
    )
    y = np.log(frame["size"]) + (frame["color"] == "red") + np.cos(frame["age"] / 5)
    frame.loc[::7, "size"], frame.loc[1::30, ["day", "at"]] = np.nan, None
    return frame, y.to_numpy()


def for_c(model, frame):
    """Return the frame as the numbers that the C takes."""
    columns = []
    for column in bundle_of(model).encoding.columns:
        values = frame[column.name]
        if column.kind == "categorical":
            codes = {category: code for code, category in enumerate(column.categories)}
            values = [np.nan if pd.isna(each) else codes.get(each, -1) for each in values]
        elif column.kind == "date":
            values = (pd.to_datetime(values) - pd.Timestamp(0)).dt.days
        elif column.kind == "time":
            values = pd.to_datetime(values, format="%H:%M").dt.hour
        columns.append(np.asarray(values, float))
    return np.column_stack(columns)


def on_table(model, n_classes=0):
    frame, y = table()
    if n_classes:
        y = np.array(["low", "high", "top"])[y.argsort().argsort() * n_classes // len(y)]
    if type(model).__name__.startswith("Auto"):
        model.fit(frame, y)
    else:
        text = frame.assign(y=y).to_csv(index=False)
        content, _, encoding = models.fitted_on_table(model, text, target="y", dates=("day",))
        bundle = bundle_of(models.loaded(content))
        model = estimator_of(replace(bundle, encoding=replace(encoding, missing=("-999.9",))))
        frame.loc[8, "age"] = -999.9
    frame.loc[2, ["color", "shape"]], frame.loc[3, ["shape", "age"]] = "unseen", [None, np.nan]
    frame.loc[4:5, "size"] = [-5, 1e6]
    return model, frame, for_c(model, frame)


def on_matrix_with_gaps():
    X, y, new = models.data(mm.SVR())
    X[::5, 2], X[:, 1], new[::3, 2:] = np.nan, 7, np.nan
    return mm.AutoSVR(n_jobs=1, random_state=0).fit(X, y), new


def on_libsvm_text():
    text = "1.5 1:10 3:2\n-2 1:-30\n0.5 3:5 4:1\n"
    model = models.loaded(models.fitted_on_table(mm.SVR(), text, target="label")[0])
    return model, np.array([[10.0, 0, 2, 0], [5, 9, 0, 3]])


def calibrated_linear(n_classes):
    """Return a table's linear classifier with a softmax, as an automatic fit may choose."""
    model, frame, rows = on_table(mm.LinearSVC(), n_classes)
    fitted = replace(bundle_of(model).fitted, softmax=(1.7, np.linspace(0.3, -0.4, n_classes)))
    return estimator_of(replace(bundle_of(model), fitted=fitted)), frame, rows


def total(kernels):
    return sum(kernels[1:], kernels[0])


#: Sums of every kernel, so that few files need compiling.
KERNELS = [total(models.NUMERIC_KERNELS[start::3]) for start in range(3)]
ON_PARTS = (
    k.OnColumns(k.RBF([0.5, 2, 1]) + k.Laplacian([1, 2, 0.3]) + k.Periodic([1, 2, 3]), [5, 0, 5])
    + k.OnColumns(k.Normalized(k.Normalized(k.Linear()) + k.ChiSquared()), range(3, 40))
    + k.OnColumns(k.Intersection() + k.Tanimoto(), [9, 2, 2, -1])
    + k.Matern(nu=0.5)
)
SCALERS = pre.RobustScaler(), pre.MaxAbsScaler(), pre.StandardScaler(), pre.MinMaxScaler(clip=True)
CASES = {
    **{
        f"estimator{at}": partial(on_numbers, each, 5)
        for at, each in enumerate(models.estimators())
    },
    **{
        f"kernels{at}": partial(on_numbers, mm.SVDD(kernel=each)) for at, each in enumerate(KERNELS)
    },
    "binary": partial(on_numbers, mm.SVC(probability=True, random_state=0), 2),
    "linear_sphere": partial(on_numbers, mm.SVDD(kernel="linear")),
    "targets": several_targets,
    "on_centers": partial(on_numbers, mm.ApproximateSVC(n_centers=9, random_state=0)),
    "compressed": compressed,
    "search": partial(on_numbers, mm.SVCCV(Cs=[1, 2], gammas=[1], cv=2), 2),
    "pipeline": lambda: on_numbers(make_pipeline(*SCALERS, mm.SVC()), 2),
    "dense_parts": partial(on_values, mm.SVDD(kernel=ON_PARTS), reals, 1),
    "sparse_parts": partial(on_values, mm.SVDD(kernel=ON_PARTS), reals, 0.2),
    "sparse_far": far_and_sparse,
    "sparse_ones": partial(on_values, mm.SVC(kernel=k.Tanimoto()), ones, 0.02, 600),
    "sparse_weights": partial(on_values, mm.LinearSVC(penalty="l1", C=0.5), reals, 0.2),
    "bits": partial(on_values, mm.SVC(), ones, 0.4),
    "bytes": partial(on_values, mm.SVC(), lambda rng, shape: rng.integers(-99, 99, shape), 1),
    "codes": partial(on_values, mm.SVC(), lambda rng, shape: rng.integers(0, 9, shape) / 7, 1),
    "imported_pair": partial(with_tied_votes, [1, 0]),
    "imported": partial(with_tied_votes, [3, 1, 0, 2]),
    "coupled_pair": partial(
        with_rule,
        2,
        conventions=lambda _: Conventions((0, 1), couples_two_classes=True),
        predicts_likeliest=lambda _: False,
    ),
    "first_release": partial(
        with_rule, 5, shifts=lambda rule: 0 * rule.shifts, predicts_likeliest=lambda _: False
    ),
    "table_classes": partial(on_table, mm.SVC(), 3),
    "table_numbers": partial(on_table, mm.SVR()),
    "softmax_pair": partial(calibrated_linear, 2),
    "softmax": partial(calibrated_linear, 3),
    "automatic_pair": partial(on_table, mm.AutoSVC(n_jobs=1, random_state=0), 2),
    "automatic": partial(on_table, mm.AutoSVC(n_jobs=1, random_state=0), 3),
    "automatic_detector": partial(on_table, mm.AutoOneClassSVM(n_jobs=1, random_state=0)),
    "automatic_matrix": on_matrix_with_gaps,
    "libsvm_text": on_libsvm_text,
}
#: Between them, these use every function of math.h and every template.
IN_FLOAT32 = [
    *("kernels0", "kernels1", "kernels2", "sparse_parts", "bits", "imported", "first_release"),
    *("softmax", "automatic", "table_numbers", "pipeline"),
]


@pytest.fixture(scope="module")
def fitted():
    return {name: case() for name, case in CASES.items()}


def exported(factory, fitted, names, dtype):
    folder = factory.mktemp(dtype)
    for name in names:
        mm.to_c(fitted[name][0], folder / f"{name}.c", dtype=dtype)
    return folder


def disagreements(compiled, folder, fitted, names, dtype, tolerance):
    """Return what is wrong with each model that does not answer as Python does."""
    wrong = {}
    for name in names:
        model, new, rows = *fitted[name][:2], fitted[name][-1]
        found = answers(compiled, folder / f"{name}.h", rows, dtype)
        is_regression = not hasattr(model, "decision_function")
        expected = {"scores": (model.predict if is_regression else model.decision_function)(new)}
        if hasattr(model, "predict_proba"):
            expected["probabilities"] = model.predict_proba(new)
        try:
            if not is_regression:
                labels = found.pop("label")
                labels = model.classes_[labels] if hasattr(model, "classes_") else labels
                # A detector's support vectors are on its boundary, where rounding decides.
                is_clear = hasattr(model, "classes_") | (
                    np.abs(expected["scores"]) > 10 * tolerance
                )
                is_clear = is_clear.reshape(len(labels), -1).all(axis=1)
                assert_array_equal(labels[is_clear], model.predict(new)[is_clear])
            assert found.keys() == expected.keys()
            for kind, values in expected.items():
                assert_allclose(found[kind], values.reshape(len(rows), -1), 0, tolerance, False)
        except AssertionError as error:
            wrong[name] = str(error)
    return wrong


def test_every_model_under_every_compiler(fitted, tmp_path_factory):
    """One test, since each worker that ran a part would fit the models again."""
    doubles = exported(tmp_path_factory, fitted, CASES, "float64")
    singles = exported(tmp_path_factory, fitted, IN_FLOAT32, "float32")
    for folder, names, dtype, tolerance, levels in [
        (doubles, CASES, np.float64, 1e-9, {"gcc": "-O2", "clang": "-O0"}),
        (singles, IN_FLOAT32, np.float32, 1e-3, {"clang": "-O0"}),
    ]:
        for compiler, level in levels.items():
            compiled = library(folder, compiler, [f"{name}.c" for name in names], level)
            assert disagreements(compiled, folder, fitted, names, dtype, tolerance) == {}

    link_for_cortex_m4(doubles, ["automatic", "kernels0"])
    link_for_cortex_m4(singles, IN_FLOAT32)
    for name in IN_FLOAT32:
        symbols = run(singles, "arm-none-eabi-nm", "-S", f"{name}.o")
        # Arithmetic in double would call the compiler's library, and a variable be b, d or C.
        called = set(re.findall(r" U (\w+)", symbols)) - {"memset", "memcpy"}
        assert called <= {"expf", "logf", "powf", "sqrtf", "tanhf", "sinf", "cosf", "fmodf"}
        assert set(re.findall(r" (\w) ", symbols)) <= set("UTtr")
        stored = sum(int(size, 16) for size in re.findall(r"(\w+) r ", symbols))
        assert 0 < stored <= float32_bytes(bundle_of(fitted[name][0])), name

    for name, declared in [
        ("bits", "unsigned char centers"),
        ("bytes", "signed char centers"),
        ("codes", "unsigned char centers"),
        ("sparse_ones", "unsigned short center_columns"),
        ("sparse_weights", "double weight_values"),
    ]:
        assert f"static const {declared}[" in (doubles / f"{name}.c").read_text("utf-8")


def link_for_cortex_m4(folder, names):
    """Link the models with newlib, keeping every function and each model's object file."""
    (folder / "main.c").write_text("int main(void) { return 0; }\n")
    flags = [*STRICT, *STRICTER, *CORTEX_M4, "-Os"]
    run(folder, "arm-none-eabi-gcc", *flags, "-c", *(f"{name}.c" for name in names))
    objects = [f"{name}.o" for name in names]
    run(folder, "arm-none-eabi-gcc", *flags, "--specs=nosys.specs", "main.c", *objects, "-lm")


def test_the_header_bounds_the_stack_with_many_classes(tmp_path):
    X = np.random.default_rng(0).normal(size=(120, 90))
    model = make_pipeline(pre.StandardScaler(), mm.SVC(probability="calibrated", random_state=0))
    mm.to_c(model.fit(X, np.arange(120) % 30), tmp_path / "many.c")
    run(tmp_path, "gcc", "-O0", "-fcallgraph-info=su", "-c", "many.c")
    graph = (tmp_path / "many.ci").read_text()
    frames = dict(re.findall(r'title: "(.*?)".*?(\d+) bytes \(static\)', graph))
    calls = re.findall(r'sourcename: "(.*?)" targetname: "(.*?)"', graph)

    def depth(function):
        below = (depth(callee) for caller, callee in calls if caller == function)
        return int(frames.get(function, 0)) + max(below, default=0)

    assert 8 * (435 + 90) < max(map(depth, frames)) <= sizes(tmp_path / "many.h")["STACK_BYTES"]


def test_a_detector_of_libsvm_keeps_its_probabilities(tmp_path):
    model, X = mm.from_libsvm(io.BytesIO(DETECTOR.encode())), models.data(mm.SVR())[2][:, :3]
    mm.to_c(model, tmp_path / "marks.c")
    found = answers(library(tmp_path, "gcc", ["marks.c"]), tmp_path / "marks.h", X)
    marks = np.array([-0.4, -0.3, -0.2, -0.1, -0.05, 0.05, 0.1, 0.2, 0.3, 0.4])
    inside = (model.decision_function(X)[:, None] >= marks).mean(axis=1).clip(0.001, 0.999)
    assert_allclose(found["probabilities"], np.c_[inside, 1 - inside], atol=1e-12)


HOSTILE = [
    *("*/ int x; /*", "/*/", "a??/", "???=", "ends\\", "a\\\nb", 'say "x"', "nul\0001", "%s{{x}}"),
    *("grün1", "é */ é", "é??/", "日本\u202e語", "\x7f\t\r.", "x" * 4095, "é" * 2048),
]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_names_and_labels_stay_text(compiler, tmp_path):
    count = len(HOSTILE)
    model, *_ = on_table(mm.LinearSVC(), 2)
    bundle = bundle_of(model)
    columns = [replace(each, name=HOSTILE[at]) for at, each in enumerate(bundle.encoding.columns)]
    columns[1] = replace(columns[1], categories=tuple(HOSTILE[:3]))
    encoding = replace(bundle.encoding, columns=tuple(columns))
    mm.to_c(estimator_of(replace(bundle, encoding=encoding)), tmp_path / "int.c")
    X = pd.DataFrame(np.eye(count), columns=HOSTILE)
    mm.to_c(mm.LinearSVC().fit(X, np.array(HOSTILE, object)), tmp_path / "2 é-b.c")
    (tmp_path / "lists.c").write_text(
        '#include "2 é-b.h"\n#include "int.h"\n'
        "const char *const *lists[] = {model_2_b_labels, model_2_b_feature_names,\n"
        "  int_feature_names, int_categories_1};\n",
        "utf-8",
    )
    compiled = library(tmp_path, compiler, ["int.c", "2 é-b.c", "lists.c"])
    lists = (ctypes.POINTER(ctypes.c_void_p) * 4).in_dll(compiled, "lists")
    for found, texts in zip(
        lists, [sorted(HOSTILE), HOSTILE, HOSTILE[:6], HOSTILE[:3]], strict=True
    ):
        for at, text in enumerate(texts):
            assert ctypes.string_at(found[at], len(text.encode()) + 1) == text.encode() + b"\0"
    (tmp_path / "use.cpp").write_text(
        '#include "2 é-b.h"\nint use(double *x) { return model_2_b_label(x); }\n', "utf-8"
    )
    assembly = run(tmp_path, compiler, *STRICT[1:], "-S", "-o-", "use.cpp")
    assert re.search(r"\b_?model_2_b_label\b", assembly), "C++ must not mangle the name"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constants_read_back_exactly(dtype, tmp_path):
    limits, source = np.finfo(dtype), Source(np.dtype(dtype))
    values = np.frombuffer(np.random.default_rng(0).bytes(8000), dtype)
    values = np.append(values[np.isfinite(values)], [limits.max, limits.smallest_subnormal])
    source.array("values", values).element(0)
    lines = "\n".join(source.declarations[0].lines)
    (tmp_path / "values.c").write_text(f"const {source.real} values[] = {{{lines}}};\n")
    found = (ctypes.c_char * values.nbytes).in_dll(library(tmp_path, "gcc", ["values.c"]), "values")
    assert found.raw == values.tobytes()


def test_the_compiler_refuses_another_header_and_fast_math(tmp_path):
    mm.to_c(on_table(mm.LinearSVR())[0], tmp_path / "m.c")
    assert "NAN marks" in run(tmp_path, "gcc", "-Ofast", "-E", "m.c", fails=True)
    earlier = (tmp_path / "m.c").read_bytes()
    mm.to_c(on_numbers(mm.LinearSVR())[0], tmp_path / "m.c")
    (tmp_path / "m.c").write_bytes(earlier)
    assert "from another export" in run(tmp_path, "gcc", "-E", "m.c", fails=True)


def test_refusals_give_the_reason_and_write_nothing(tmp_path):
    X, y, _ = models.data(mm.SVC())
    model, words = mm.SVC().fit(X, y), "say,y\n" + "good day,a\nbad night,b\n" * 5
    worded = models.fitted_on_table(mm.SVC(), words, target="y", words=("say",))[0]
    bundle = bundle_of(on_table(mm.SVR())[0])
    steep = replace(bundle, encoding=bundle.encoding.with_warps([Warp(0, (1, 1 + 1e-9), (0, 1))]))
    for refused, name, dtype, message in [
        (estimator_of(steep), "m.c", "float32", "equal in float32"),
        (mm.SVC(kernel=k.Matern(nu=0.8)).fit(X, y), "m.c", float, "Bessel"),
        (mm.SVC(kernel=k.FromFeatures(np.sin)).fit(X, y), "m.c", float, "Python"),
        (mm.SVC(kernel=k.Spectrum(1)).fit(["ab", "cd"], [0, 1]), "m.c", float, "substrings"),
        (models.loaded(worded), "m.c", float, "--words"),
        (mm.Nystroem(n_components=3).fit(X), "m.c", float, "to_c takes"),
        (mm.SVC(), "m.c", float, "not fitted"),
        (mm.SVC().fit(X * 1e40, y), "m.c", "float32", "range of float32"),
        (mm.SVC(gamma=1e-50).fit(X, y), "m.c", "float32", "range of float32"),
        (model, "m.c", "float16", "dtype must be"),
        (model, "m.h", float, "ends in .c"),
        (model, "it's.c", float, "cannot include"),
        (model, "math.c", float, "math.h"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mm.to_c(refused, tmp_path / name, dtype=dtype)
    assert not list(tmp_path.iterdir())


def test_the_command_replaces_only_its_own_header(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mm.save(on_numbers(mm.SVC())[0], "m.mm")
    assert main(["export", "m.mm", "-o", "m.c"]) == 0
    assert main(["export", "m.mm", "-o", "m.c", "--float32"]) == 0
    assert "m_label(const float *features)" in Path("m.h").read_text()
    Path("own.h").write_text("int own;")
    assert main(["export", "m.mm", "-o", "own.c"]) == 1
    assert "maxmargin did not write it" in capsys.readouterr().err
    assert (Path("own.h").read_text(), Path("own.c").exists()) == ("int own;", False)
