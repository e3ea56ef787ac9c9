"""JAX's `jax_default_matmul_precision`, together with who set it.

JAX traces a custom derivative rule late, under whatever setting holds then. So a construct keeps
the setting under which it was made, and puts it back whenever its code is traced.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import jax

# The value that fdiff last gave to JAX's setting. Any other value there is the user's.
_ours: ContextVar[str | None] = ContextVar("ours", default=None)


class Matmul(NamedTuple):
    value: str | None
    is_users: bool

    @classmethod
    def in_force(cls) -> "Matmul":
        value = jax.default_matmul_precision.value
        return cls(value, value not in (None, _ours.get()))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Put this setting in force. One without a value changes nothing."""
        if self.value is None:
            yield
            return
        token = _ours.set(None if self.is_users else self.value)
        try:
            with jax.default_matmul_precision(self.value):
                yield
        finally:
            _ours.reset(token)
