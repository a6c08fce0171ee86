"""How steps of a repaired graph take several requests at once.

A step needs no rule here if it is pointwise along every packed dim and meets no real size.
"""
