import warnings

import pytest

from dynshape._errors import DynshapeWarning


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    """Most faults here end in a warning and a right answer, which would otherwise pass unseen."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", DynshapeWarning)
        yield
