"""What `full_output=True` returns beside the answer."""

from dataclasses import dataclass

import jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Info:
    """How a solve or an integration went: a pytree of arrays without sensitivity.

    `status` compares equal to members of `Status`. `residual` is the largest component of the
    optimality condition. Later releases may add fields.
    """

    converged: jax.Array
    status: jax.Array
    steps: jax.Array
    residual: jax.Array
