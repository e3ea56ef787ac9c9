"""Solves that form their matrix: search, certify, and search again if need be."""
