"""From the user's Python to data: closures, pytrees and the user's line, in any release of JAX."""
