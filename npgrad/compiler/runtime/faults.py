"""A fault in generated code, as opposed to an error that the function itself would raise."""

from __future__ import annotations

from npgrad.errors import warn


class CompilerFault(RuntimeError):
    """Generated code could not be compiled or run, although the operations themselves can."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(
            f"npgrad's generated code failed with {type(cause).__name__}: {cause}. This is a "
            "fault in npgrad or in its installation, and not in your function"
        )


def warn_of(fault: CompilerFault) -> None:
    """Say that work goes on without the generated code."""
    warn(f"{fault}. It runs uncompiled.", RuntimeWarning)
