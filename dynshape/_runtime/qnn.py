"""Defaults for the QNN plugin, so that its name alone is enough."""

from pathlib import Path
from typing import Any

# Without an NPU to ask, the compiler assumes a small one, on which real models run out of memory.
_EMULATED = {"htp_arch": "73", "soc_model": "60"}


def complete(settings: dict[str, str], devices: list[Any]) -> dict[str, str]:
    defaults = {}
    if not settings.keys() & {"backend_path", "backend_type"}:
        plugin = Path(devices[0].ep_metadata["library_path"])
        library = "QnnHtp.dll" if plugin.suffix == ".dll" else "libQnnHtp.so"
        defaults["backend_path"] = str(plugin.with_name(library))
    if devices[0].device.type.name != "NPU" and not settings.keys() & _EMULATED.keys():
        defaults |= _EMULATED
    return defaults | settings
