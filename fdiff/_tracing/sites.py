"""The user's line: for the running call, for an equation, and for an exception."""

import os
import sys
import sysconfig
import traceback

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_PLUMBING = (
    _PACKAGE,
    os.path.dirname(jax.__file__) + os.sep,
    _STANDARD + "contextlib.py",
    _STANDARD + "functools.py",
)

source_info_util.register_exclusion(_PACKAGE)


def call_site() -> str:
    """`file:line` of the innermost running frame outside fdiff and JAX."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(_PLUMBING):
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown line"


def equation_site(eqn: JaxprEqn) -> str:
    """`file:line` that traced `eqn`; empty inside the functions that JAX itself compiles."""
    return source_info_util.summarize(eqn.source_info).rpartition(" (")[0].rpartition(":")[0]


def error_site(error: BaseException) -> str:
    """`file:line` of the user's code nearest to where `error` was raised."""
    # An error raised while transposing keeps the frames that traced the operation in its cause.
    if error.__cause__ and type(error.__cause__).__name__ == "JaxStackTraceBeforeTransformation":
        error = error.__cause__
    libraries = (sysconfig.get_path("purelib"), _STANDARD)
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    outside = [frame for frame in frames if not frame[0].startswith(_PLUMBING)]
    own = [frame for frame in outside if not frame[0].startswith(libraries)] or outside
    return "{}:{}".format(*own[-1]) if own else call_site()
