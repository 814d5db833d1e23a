"""Decorators that compile per-pixel loops with numba.

numba's cache is invalidated only by a change to a kernel's own file, not by a change here.

The first start waits for the compiler. So a kernel is only loops, and its caller allocates: numba
compiles each NumPy function that a kernel uses, which takes from 0.1 s to several seconds.
"""

import fcntl
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import register_jitable

F = np.float32  # numba promotes arithmetic with a bare float literal to float64
# All fastmath flags except the approximations of 1/x and √x. Only a loop's vectorised form uses
# those, and which form runs can depend on array addresses, so the same image would give different
# results.
_FASTMATH_FLAGS = {"nnan", "ninf", "nsz", "contract", "reassoc"}
# NumPy's error model omits zero checks that stop vectorising.
_OPTIONS = {"fastmath": _FASTMATH_FLAGS, "error_model": "numpy", "no_cfunc_wrapper": True}
# Without numba's runtime there are no reference counts to compile. The docstring of
# `register_jitable` describes this option. A kernel that allocates then fails to compile.
_LOOP_OPTIONS = _OPTIONS | {"_nrt": False}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile and cache `function`, which may not create, copy or return an array."""
    return cast(Function, njit(cache=True, **_LOOP_OPTIONS)(function))


def allocating_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile and cache `function`, which creates arrays. The first start should not need it."""
    return cast(Function, njit(cache=True, **_OPTIONS)(function))


def inner_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for kernels of the same file, without a wrapper for calls from Python."""
    return cast(Function, register_jitable(**_LOOP_OPTIONS)(function))


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` to be inlined into kernels of the same file."""
    return cast(Function, njit(inline="always")(function))


def emit_broadcast(builder: Any, scalar: Any, vector_type: Any) -> Any:
    """Return a vector with `scalar` in every lane, for an intrinsic in LLVM's IR."""
    index_type = ir.IntType(32)
    single = builder.insert_element(vector_type(None), scalar, index_type(0))
    return builder.shuffle_vector(single, single, ir.VectorType(index_type, vector_type.count)(0))


def emit_bytes(builder: Any, floats: Any) -> Any:
    """Return the vector `floats` truncated, and clipped to unsigned bytes, for an intrinsic."""
    integers, octets = (ir.VectorType(ir.IntType(n), floats.type.count) for n in (32, 8))
    result = builder.fptosi(floats, integers)
    for comparison, limit in (("<", integers(0)), (">", integers(255))):
        result = builder.select(builder.icmp_signed(comparison, result, limit), limit, result)
    return builder.trunc(result, octets)


def unpack_arguments(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Return an intrinsic's `arguments`, with each array as a structure with `data` and `shape`."""
    return [
        context.make_array(kind)(context, builder, x) if isinstance(kind, types.Array) else x
        for kind, x in zip(signature.args, arguments, strict=True)
    ]


def disable_blas() -> None:
    """Keep numba from importing most of SciPy to look for a BLAS, which no kernel calls.

    Call it before the first kernel, and only in a process that does not use `scipy.linalg`.
    """
    sys.modules.setdefault("scipy.linalg.cython_blas", None)  # type: ignore[arg-type]


def is_cache_cold() -> bool:
    """Return whether numba has yet to compile for this installation and processor.

    Of several processes that start together, only one gets True.
    """
    with Path(__file__).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        _probe_cache()
    return bool(cast(Any, _probe_cache).stats.cache_misses)


def get_cache_directory() -> Path:
    """Return the writable directory in which numba caches the kernels of this package."""
    return Path(cast(Any, _probe_cache).stats.cache_path)


@kernel
def _probe_cache() -> None:
    pass
