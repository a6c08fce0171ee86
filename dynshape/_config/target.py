"""What the provider that will run a static graph needs of its repairs."""

from dataclasses import dataclass


class Release(tuple[int, ...]):
    """A version of onnxruntime that remembers which others the rules have compared it with.

    A bundle may meet another version, and its graphs are right wherever each comparison agrees.
    """

    def __init__(self, _: object = ()) -> None:
        self._compared: set[tuple[int, ...]] = set()

    def __lt__(self, other: tuple[int, ...]) -> bool:
        self._compared.add(other)
        return tuple(self) < other

    def __ge__(self, other: tuple[int, ...]) -> bool:
        return not self < other

    def alike(self) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
        """The first version that is known to compute alike, and the first that no longer does."""
        passed = {each for each in self._compared if each <= tuple(self)}
        return max(passed, default=None), min(self._compared - passed, default=None)


@dataclass(frozen=True)
class Target:
    """The defaults describe a provider that runs every operator as ONNX defines it."""

    is_inexact: bool = False  # Its arithmetic may differ from the CPU's, if only in a last bit.
    saturates: bool = False  # It computes in half precision, with no infinity.
    mispads: bool = False  # Some forms of Pad, and of a MaxPool's border, are silently wrong.
    misreads: bool = False  # At some shapes it gathers or broadcasts wrongly, with no error.
    misscales: bool = False  # Its Resize takes the ratio of the sizes for the scale.
    turns_outputs: bool = True  # It can transpose a tensor that the graph also returns.
    rounds_integers: bool = False  # Its integers have 32 bits and no Neg, and may be rounded.
    narrows: bool = False  # It has no doubles, and divides and compares integers as singles.
    widens: bool = False  # Unless it `saturates`, it computes float16 in single precision.
    fuses_where: bool = False  # It joins a Where with the Less before it, and rounds to float32.
    lacks_scan: bool = False  # Its Scan misreads what the body takes from the graph around it.
    closed_loops: bool = False  # It cannot compile a loop whose body reads the graph around it.
    lacks_fused: bool = False  # It lacks onnxruntime's own attention and fused norms.
    lacks_lengths: bool = False  # Its recurrent layers take no sequence lengths.
    portable: bool = False  # The graph must also be right with infinities and single precision.
    is_npu: bool = False  # Its users want even light nodes kept off the CPU.
    integer_groups: bool = False  # It runs any operator between quantisers in 8 or 16 bits.
    calibrated: bool = False  # The graph may be quantised later, by the ranges of its tensors.
    writes_in_place: bool = False  # An output may be bound to the memory of an input.
    scatters_in_place: bool = False  # Writing a few elements of a tensor does not copy the rest.
    attends_as_cpu: bool = False  # Its GroupQueryAttention kernel is the CPU provider's.
    keeps_signed_zeros: bool = False  # Repairs must leave -0.0 as it is, for a later division.
    release: tuple[int, ...] = ()  # Of onnxruntime, whose kernels define the answers.
    operators: frozenset[str] | None = None  # Those that it runs, if it is known to lack some.
    # If it computes in halves, and leaves all unknown shapes to the CPU: the operators it takes.
    static_operators: frozenset[str] | None = None
    # If it runs most float16 nodes in float32: the domain, name and opsets of the others.
    half_kernels: frozenset[tuple[str, str, int, int]] | None = None

    def runs(self, *operators: str) -> bool:
        return self.operators is None or self.operators.issuperset(operators)


# For a graph whose provider is not known: every workaround that changes no answer.
ANY_PROVIDER = Target(mispads=True, misreads=True, turns_outputs=False)
