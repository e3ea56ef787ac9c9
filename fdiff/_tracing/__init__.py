"""What every capability needs from JAX's tracing: closures, constructs and the jaxpr walker."""
