"""Reads a function's code to find where it jumps, has a kink, or changes too fast to sample."""
