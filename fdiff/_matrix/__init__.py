"""Functions of a matrix whose derivatives hold where its factors have none."""
