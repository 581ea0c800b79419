"""Saving and loading models, in a format that holds data and never code."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

from maxmargin._atomic import File
from maxmargin._public import public
from maxmargin.estimators.exchange.table_model import TableModel
from maxmargin.formats.saved import container, values
from maxmargin.formats.saved import record as model_record
from maxmargin.formats.saved.fields import Fields
from maxmargin.tables.encode.encoding import TableEncoding

#: What well-formed JSON of the wrong shape can raise on its way to becoming a model.
_MISFITS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


@public
def save(model: Any, file: File) -> None:
    """Save a fitted model, so that `load` gives one that predicts the same bits.

    Parameters
    ----------
    model : estimator
        Any fitted estimator or transformer of maxmargin whose kernel is not a Python function.
    file : path or binary file
        A path is replaced atomically: after any failure the old file is still there.

    Examples
    --------
    >>> import io
    >>> from maxmargin import SVC, load, save
    >>> file = io.BytesIO()
    >>> save(SVC().fit([[0], [1]], ["no", "yes"]), file)
    >>> load(io.BytesIO(file.getvalue())).predict([[0.9]]).tolist()
    ['yes']
    """
    table = None
    if isinstance(model, TableModel):
        model, table = model.estimator, model._encoding.to_json()
    arrays: list[np.ndarray] = []
    record = values.encode(model_record.describe(model), arrays)
    manifest = {"writer": _writer(), "model": record, "table": table}
    try:
        _rebuild(manifest, arrays)  # Better refused now than found unreadable in a year.
    except _MISFITS as error:
        raise ValueError(f"This model cannot be saved: {error}") from error
    container.write_container(file, manifest, arrays)


@public
def load(file: File) -> Any:
    """Load a saved model. No code in the file is ever run.

    Parameters
    ----------
    file : path or binary file

    Returns
    -------
    estimator
        Set to predict on the CPU. For a file from ``maxmargin fit``, a `TableModel`, which
        takes a data frame with the original columns.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, inconsistent or of a newer format.
    """
    text, body = container.read_container(file)
    try:
        return _rebuild(*container.unpack(text, body))
    except _MISFITS as error:
        raise ValueError(
            f"{container.name_of(file)} is not a consistent model: {error}; save it again, or "
            "upgrade maxmargin if a newer version wrote it"
        ) from error


def _rebuild(manifest: Any, arrays: list[np.ndarray]) -> Any:
    fields = Fields(manifest)
    _, model, table = fields.take("writer", str), fields.take("model"), fields.take("table")
    fields.finish()
    estimator = model_record.restore(values.decode(model, arrays))
    return estimator if table is None else TableModel(estimator, TableEncoding.from_json(table))


def _writer() -> str:
    try:
        return f"maxmargin {version('maxmargin')}"
    except PackageNotFoundError:
        return "maxmargin"
