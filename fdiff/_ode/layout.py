"""How the user's state and time relate to the vector and the time that are integrated."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from fdiff._tracing.packing import unpack
from fdiff._tracing.trees import Frame, PyTree, is_array


class Layout(NamedTuple):
    """`time` is the dtype of the user's time, which is `sign` times ours."""

    frame: Frame
    leaves: list[ShapeDtypeStruct]
    time: Any
    sign: Array

    def state(self, y: Array) -> PyTree:
        return self.frame.fill(unpack(y, self.leaves))

    def states(self, ys: Array) -> PyTree:
        """The state with a leading axis, on the arrays that are held fixed too."""
        repeated = lambda x: jnp.broadcast_to(x, (len(ys), *jnp.shape(x))) if is_array(x) else x
        frame = Frame(self.frame.tree, self.frame.taken, list(map(repeated, self.frame.rest)))
        return frame.fill(unpack(ys, self.leaves))

    def clock(self, t: Array) -> Array:
        return (self.sign * t).astype(self.time)
