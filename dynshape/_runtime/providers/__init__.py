"""Execution providers: what is particular to each, and which ones this installation has."""
