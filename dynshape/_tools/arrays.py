"""Requests and results as .npz files. Nothing in them is ever unpickled."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dynshape._errors import ConfigError
from dynshape._writing import replacing


def read_npz(path: str | os.PathLike[str]) -> dict[str, Any]:
    remedy = "Save the inputs with numpy.savez(path, name=array, ...), and strings as dtype str."
    try:
        with Path(path).open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ConfigError(f"{path} is not an .npz file. {remedy}")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return {name: _decoded(array) for name, array in archive.items()}
    except ConfigError:
        raise
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # Each decompressor, and numpy's parser, has errors of its own.
        raise ConfigError(f"Cannot read {path}: {error}. {remedy}") from error


def write_npz(path: str | os.PathLike[str], arrays: Mapping[str, Any]) -> None:
    """Write arrays as numpy.savez does. That function cannot save an array called `file`."""
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise ConfigError(f"The output {name} is not a tensor, so an .npz file cannot hold it.")
    try:
        with replacing(Path(path)) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{_member(name)}.npy", "w", force_zip64=True) as member:
                    plain = array.astype(str) if array.dtype.kind == "O" else array
                    np.lib.format.write_array(member, plain, allow_pickle=False)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error


def _decoded(array: Any) -> Any:
    """Decode an array of bytes as UTF-8, the encoding of ONNX strings."""
    return np.char.decode(array, "utf-8") if np.asarray(array).dtype.kind == "S" else array


def _member(name: str) -> str:
    """The name itself, unless unzipping it would leave the folder."""
    parts = name.replace("\\", "/").split("/")
    return name if parts[0] and ".." not in parts else name.replace("/", "%2F").replace("\\", "%5C")
