"""Inequalities, `prox` and complementarity: a search for the active set, then Newton's steps."""
