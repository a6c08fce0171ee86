import importlib
import pkgutil

import pytest

from tests.padding import families
from tests.padding.families.kit import check

CASES = {
    f"{module.name.removeprefix('cases_')}/{name}": case
    for module in pkgutil.iter_modules(families.__path__)
    if module.name.startswith("cases_")
    for name, case in importlib.import_module(f"{families.__name__}.{module.name}").CASES.items()
}


@pytest.mark.parametrize("poison", [False, True], ids=["zeros", "nan"])
@pytest.mark.parametrize("name", CASES)
def test_padded_equals_plain(name, poison):
    check(CASES[name], poison)
