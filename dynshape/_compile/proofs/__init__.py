"""What can be proven of a model's state: that a prompt may be cut, and which axes are which."""

from dynshape._compile.proofs import attention, backward  # noqa: F401 (they enrol their rules)
from dynshape._compile.proofs.axes import proven_axes
from dynshape._compile.proofs.flow import Flow
from dynshape._compile.proofs.pieces import prove

__all__ = ["Flow", "prove", "proven_axes"]
