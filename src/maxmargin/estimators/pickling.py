"""Pickles that name no private module, so that the package can be rearranged freely.

A pickle holds a version and the object's attributes: the constructor's arguments as they were
given, and the fitted attributes. A private object among them is replaced by its plain state in the
saved format. Arrays are not packed, which would take several times as long as copying them.
"""

from typing import Any, ClassVar, Self

import numpy as np

from maxmargin._migrations import migrated
from maxmargin.formats.reference import Reference
from maxmargin.formats.saved.files import describe_reference, restore_reference
from maxmargin.formats.saved.state import TrustedFields, describe_kernel_model, restore_kernel_model
from maxmargin.kernels.samples import Given, unwrapped
from maxmargin.model.fitted import FittedModel
from maxmargin.optim.paths import Plan
from maxmargin.runtime.settings import EstimatorSpec, defaults
from maxmargin.tables.encode.encoding import TableEncoding

#: The version of the pickled state. A pickle with a higher one is refused.
VERSION = 2
#: The key of the version and of the plain states. A pickle of release 0.1.0 lacks it.
_KEY = "_maxmargin"
#: The large attributes that repeat a field of the model's state. joblib would store both.
_REPEATED = {"support_vectors_": "support_vectors", "dual_coef_": "dual_coef"}


class Picklable:
    """A mixin that pickles private objects as plain data, and migrates old pickles."""

    #: Set by estimators that hold a `FittedModel`, which cannot be restored without it.
    _formulation: ClassVar[str]
    #: Set by `TableModel` before its `Reference`, which cannot be restored without it.
    _encoding: TableEncoding

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(super().__getstate__() or {})  # type: ignore[call-overload]
        plain = {name: state for name, value in attributes.items() if (state := self._plain(value))}
        fields = _model_fields(plain)
        repeated = [
            name
            for name, field in _REPEATED.items()
            if _are_same(attributes.get(name), fields.get(field))
        ]
        kept = {name: attributes[name] for name in attributes if name not in (*plain, *repeated)}
        return kept | {_KEY: {"version": VERSION, "attributes": plain, "repeated": repeated}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if _KEY not in state:
            vars(self).update(migrated(type(self), state))
            return
        if (version := state[_KEY]["version"]) > VERSION:
            raise ValueError(
                f"This pickle has version {version}, and this maxmargin reads up to {VERSION}. "
                "Upgrade maxmargin."
            )
        vars(self).update({name: value for name, value in state.items() if name != _KEY})
        plain = state[_KEY]["attributes"]
        for name, (kind, value) in plain.items():
            setattr(self, name, self._restored(kind, value))
        for name in state[_KEY].get("repeated", ()):
            vars(self)[name] = _model_fields(plain)[_REPEATED[name]]

    def __copy__(self) -> Self:
        """Return a shallow copy that shares the fitted model. The default would rebuild it."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _plain(self, value: Any) -> tuple[str, Any] | None:
        """Return the kind and the plain state of a private object, or None for any other value."""
        match value:
            case FittedModel():
                fields = describe_kernel_model(value).items()
                state = {name: unwrapped(item) for name, item in fields if item is not None}
                return "model", (
                    self._formulation,
                    state,
                    isinstance(value.expansion.centers, Given),
                )
            case Plan():
                return "plan", dict(vars(value))
            case Given():
                return "samples", value.value
            case TableEncoding():
                return "table", value.to_json()
            case Reference():
                return "reference", describe_reference(value)
        return None

    def _restored(self, kind: str, plain: Any) -> Any:
        """Rebuild a private object from the kind and state that `_plain` returned."""
        match kind:
            case "model":
                name, state, is_given = plain
                given = {"support_vectors": Given(state["support_vectors"])} if is_given else {}
                fields = TrustedFields(state | given)
                spec = EstimatorSpec(name, defaults(name))
                return restore_kernel_model(spec, fields, imported="certificate" not in state)
            case "plan":  # less any fields that another release had
                return Plan(**{name: plain[name] for name in plain.keys() & Plan.__annotations__})
            case "samples":
                return Given(plain)
            case "table":
                return TableEncoding.from_json(plain)
        return restore_reference(plain, self._encoding)


def _model_fields(plain: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of the kernel model among an object's plain states, if it has one."""
    return next((state[1] for kind, state in plain.values() if kind == "model"), {})


def _are_same(first: Any, second: Any) -> bool:
    """Return whether both are one array, or float64 arrays with the same bits."""
    if not (isinstance(first, np.ndarray) and type(first) is type(second)):
        return False
    return first is second or (
        first.dtype == second.dtype == np.float64
        and np.array_equal(first.view(np.uint64), second.view(np.uint64))
    )
