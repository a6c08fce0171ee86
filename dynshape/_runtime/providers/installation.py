"""Which providers this installation has, and what to do about one that it lacks."""

import difflib
import importlib
from typing import Any

from dynshape._errors import ProviderError
from dynshape._runtime import fork
from dynshape._runtime.ort import VERSION, native
from dynshape._runtime.providers.catalog import BUILT_IN, PLUGINS
from dynshape._signals import unless_signalled

# Each of these installs the module `onnxruntime`, over the files of any other.
_WHEELS = (
    "onnxruntime",
    "onnxruntime-cann",
    "onnxruntime-directml",
    "onnxruntime-gpu",
    "onnxruntime-migraphx",
    "onnxruntime-openvino",
    "onnxruntime-rocm",
    "onnxruntime-trt-rtx",
    "onnxruntime-vitisai",
    "onnxruntime-webgpu",
    "onnxruntime-windowsml",
)
_PLACEHOLDER = "0.0.0"  # The version of a package that only reserves its name.
# Older versions keep no record of the options that a plugin was given.
REPORTS_PLUGIN_OPTIONS = VERSION >= (1, 32)
_registering = fork.lock()


def plugin_devices(name: str) -> list[Any]:
    """The devices of a registered plugin. Empty for a provider that is built in."""
    return [
        each
        for each in native.get_ep_devices()
        if name in (each.ep_name, each.ep_name.partition(".")[0])
        and "library_path" in each.ep_metadata
    ]


def is_available(name: str) -> bool:
    """Registers the provider's plugin, if that is installed and needed."""
    with _registering:
        if plugin_devices(name):
            return True
        if name in native.get_available_providers():
            return name in native.get_all_providers()
        module = PLUGINS[name].module if name in PLUGINS else None
        if module is None or version_of(PLUGINS[name].package) == _PLACEHOLDER:
            return False
        try:
            library = importlib.import_module(module).get_library_path()
            native.register_execution_provider_library(name, library)
        except ModuleNotFoundError:
            return False
        except unless_signalled(Exception) as error:
            # The plugin is foreign code, and may raise anything.
            if "already registered" in str(error):  # It found no device the first time.
                return False
            raise ProviderError(
                f"The plugin for {name} is installed, but onnxruntime "
                f"{native.get_version_string()} cannot load it: {error}. "
                f"Upgrade onnxruntime and {PLUGINS[name].package}."
            ) from error
        return bool(plugin_devices(name))


def version_of(package: str | None) -> str | None:
    if not package:
        return None
    from importlib import metadata  # It is slow to import, and the CPU provider does without.

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def explain_absence(name: str) -> str:
    available = ", ".join(native.get_available_providers())
    return f"{name} is not available; this onnxruntime has {available}. {_remedy(name)}"


def _remedy(name: str) -> str:
    wheels = [wheel for wheel in _WHEELS if version_of(wheel)]
    if (version_of("onnxruntime-qnn") or "").startswith("1."):  # From 2.0 it is a plugin.
        wheels.append("onnxruntime-qnn")
    plugin, vendor = PLUGINS.get(name), BUILT_IN[name].package if name in BUILT_IN else None
    # One command a line, since PowerShell 5 has no &&.
    swap = f"\n  pip uninstall -y {' '.join(wheels)}\n  pip install {vendor}"
    if vendor in wheels and len(wheels) > 1:
        return f"{' and '.join(wheels)} are installed over each other. Run:{swap}"
    if plugin and version_of(plugin.package) not in (None, _PLACEHOLDER):
        cause = f"{plugin.package} is installed, but finds no device"
        if plugin.only_on:
            return (
                f"{cause}: it serves only {plugin.only_on}. Check the driver, or, on "
                f"another processor, use the vendor's wheel:{swap}"
            )
        return f"{cause}. Check its driver."
    if plugin and plugin.published:
        other = f"\nOr use the vendor's wheel:{swap}" if vendor in _WHEELS else ""
        return f"Run: pip install {plugin.package}{other}"
    if vendor:
        return f"It comes with {vendor}, which replaces onnxruntime. Run:{swap}"
    known = {_short(each): each for each in (*native.get_all_providers(), *BUILT_IN, *PLUGINS)}
    close = [known[each] for each in difflib.get_close_matches(_short(name), known, n=1)]
    if close and close != [name]:
        return f"Did you mean {close[0]}?"
    return "Install a build that has it, or register its plugin library first."


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")
