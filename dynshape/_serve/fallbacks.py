"""The one place that decides whether a slower route may be taken, and that says when one is."""

from collections.abc import Hashable

from dynshape._errors import UnsafePaddingError, warn


class Fallbacks:
    """Each method raises, or warns once for its topic and lets the caller go on."""

    def __init__(self, strict: bool, allows_cpu: bool) -> None:
        self._strict, self._allows_cpu = strict, allows_cpu
        self._warned: dict[Hashable, object] = {}

    @property
    def allows_cpu(self) -> bool:
        return self._allows_cpu and not self._strict

    def slower(self, topic: Hashable, cause: str, effect: str, remedy: str) -> None:
        """Report a route that compiles more than once for each bucket, or that splits the model."""
        if self._strict:
            raise UnsafePaddingError(
                f"{cause} {remedy} Or use padding='exact', which takes a slower route."
            )
        self.note(topic, f"{cause} {effect} {remedy}")

    def to_cpu(self, topic: Hashable, cause: str, remedy: str) -> None:
        """Report that a dynamic CPU session serves a whole request."""
        if not self.allows_cpu:
            raise UnsafePaddingError(
                f"{cause} {remedy} Or use padding='exact' and allow the CPU, to run it there."
            )
        self.note(topic, f"{cause} Such requests run unpadded on the CPU. {remedy}")

    def around(self, fault: str) -> None:
        """Report that a graph failed its check on the device, so that its requests go elsewhere."""
        place = "on the CPU" if self.allows_cpu else "in graphs of their own size"
        effect = f"That graph serves nothing, and its requests run unpadded {place}."
        self.slower(fault, fault, effect, "Please report this, with the model if you can.")

    def note(self, topic: Hashable, message: str) -> None:
        """Warn, once for each topic, of something that the user has allowed but may not expect."""
        if self._warned.setdefault(topic, mine := object()) is mine:  # One step, for threads.
            warn(message)
