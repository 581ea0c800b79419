"""Where a test runs the device's code: in its plain form, in Triton's interpreter, or on a GPU."""

import dataclasses
import functools

import pytest


def can_interpret():
    """Triton either interprets or compiles, from its import on. A GPU has the first claim."""
    with pytest.MonkeyPatch.context() as patch:
        try:
            import torch

            if torch.cuda.is_available():
                return False
            patch.setenv("TRITON_INTERPRET", "1")
            _speed_up_interpreter()
        except ImportError:
            return False
    return True


@functools.cache
def _speed_up_interpreter():
    """Spare the interpreter two kinds of work that change no result.

    It tests each integer operation for overflow, and outside its debug mode discards the answer.
    It also redirects the whole language at every inner call, where once in a launch for each module
    is enough.
    """
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    redirect, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once(function):
        if (module := id(function.__globals__)) in done:
            return None
        done.add(module)
        return redirect(function)

    def afresh(*arguments, **options):
        done.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = once, afresh


def device_for(where, patch):
    """The `device` that runs "native", "plain", "interpreted" or "cuda". Skips if there is none."""
    if where == "native":
        return "cpu"
    torch = pytest.importorskip("torch", reason="the device back end needs maxmargin[gpu]")
    patch.delenv("TRITON_INTERPRET", raising=False)
    if where == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("torch finds no CUDA GPU")
        # The tests' problems are small, and would stay on the host.
        patch.setattr("maxmargin.backends.placement.ALWAYS_USED", {"cuda"})
        return where
    if where == "interpreted":
        if not can_interpret():
            pytest.skip("the interpreter needs Triton, and a machine with no GPU")
        patch.setenv("TRITON_INTERPRET", "1")
    return "torch-cpu"


def force_device_blocks(patch):
    """Tiny blocks, so that float32 and shrinking run on small problems."""
    from maxmargin.backends.torch import backend

    patch.setattr(backend, "LARGEST_WORKING_SET", 24)
    patch.setattr(backend, "WORKING_SET_SIZES", (24, 48))
    patch.setattr("maxmargin.backends.placement._LEAST_MATRIX_WORK", 0)
    patch.setattr("maxmargin.model.device._WORTH_FLOAT32", 0)
