"""Writing a padded model for programs that are not Python."""

from dynshape._tools.export.api import export

__all__ = ["export"]
