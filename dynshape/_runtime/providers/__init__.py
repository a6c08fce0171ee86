"""Execution providers: one module for each, which holds all that is particular to it."""
