"""Taking turns on a device, for the whole process.

Some providers crash when two sessions work at once, even if one is only being made or freed. And
while a graph is captured, other work on its device would be recorded with it, or break it.
"""

from dynshape._runtime import fork

TURN = fork.reentrant_lock()


class FreedInTurn:
    """Lets go of what it holds in its turn, if it is `exclusive`."""

    exclusive = False

    def __del__(self) -> None:
        if self.exclusive:
            with TURN:
                vars(self).clear()
