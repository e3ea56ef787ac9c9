"""Newton's method and the certificate for any operator: matrix-free, sparse, banded or stored."""
