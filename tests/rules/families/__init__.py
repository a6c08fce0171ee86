"""One module for each family of rules, with the generators of its nodes and its table, `CASES`.

Importing a family enrols its generators. `corners` has the cases that cross families.
"""

import importlib
import pkgutil

FAMILIES = [
    importlib.import_module(family.name)
    for family in pkgutil.iter_modules(__path__, f"{__name__}.")
]
