"""Following a failure from the construct that had it to the results that it influenced."""
