"""One generator for each operator, in families like the rules. Importing a family enrols them."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
