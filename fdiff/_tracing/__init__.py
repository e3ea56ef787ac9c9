"""What every capability needs from JAX's tracing: closures, constructs and the jaxpr walker."""

from fdiff._tracing import cache  # noqa: F401  (it registers the eager evaluation of constructs)
