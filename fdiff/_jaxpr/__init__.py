"""The primitive behind every construct, the jaxpr walker, and the passes that all parts need."""
