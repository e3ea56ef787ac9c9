"""Linear algebra in interchangeable forms: dense, sparse and matrix-free. It knows no solver."""
