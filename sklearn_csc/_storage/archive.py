"""The stored format: an ``.npz`` of plain arrays, with a JSON manifest that holds the rest."""

import json
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from sklearn.base import BaseEstimator

from .migrations import from_format_1
from .states import State, declared_name, get_state, set_state

FORMAT, VERSION = "sklearn_csc", 2
MAX_BYTES = 1 << 30
_SEQUENCES = {"list": list, "tuple": tuple}
_BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (
        np.random.MT19937,
        np.random.PCG64,
        np.random.PCG64DXSM,
        np.random.Philox,
        np.random.SFC64,
    )
}

Classes = Mapping[str, type]


def _encode(value: Any, arrays: dict[str, np.ndarray], classes: Classes) -> Any:
    """A JSON value, or a ``[tag, content]`` pair."""

    def encode(part: Any) -> Any:
        return _encode(part, arrays, classes)

    if isinstance(value, np.ndarray) and value.dtype == object:
        return ["objects", encode(value.tolist())]
    if isinstance(value, np.ndarray | np.generic):
        arrays[name := f"array_{len(arrays)}"] = np.asarray(value)
        return ["array" if isinstance(value, np.ndarray) else "scalar", name]
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [encode(part) for part in value]]
    if isinstance(value, dict):
        return ["dict", [[encode(key), encode(part)] for key, part in value.items()]]
    if isinstance(value, joblib.Memory):
        return encode(value.location)
    if isinstance(value, os.PathLike):
        return ["path", os.fspath(value)]
    if isinstance(value, np.random.RandomState):
        return ["random_state", encode(value.get_state(legacy=False))]
    if isinstance(value, np.random.Generator):
        return ["generator", encode(value.bit_generator.state)]
    if isinstance(value, BaseEstimator) and classes.get(type(value).__name__) is type(value):
        parameters, state = BaseEstimator.get_params(value, deep=False), get_state(value)
        return ["estimator", [type(value).__name__, encode(parameters), encode(state)]]
    if hasattr(value, "__array__"):
        return encode(np.asarray(value))
    raise ValueError(
        f"A {type(value).__name__} cannot be stored in this format. Use pickle for it instead."
    )


def _build(kind: type, parameters: State, state: State, version: int) -> Any:
    added: State = {}
    if version == 1:
        parameters, state, added = from_format_1(declared_name(kind), parameters, state)
    if any(hasattr(kind, key) for key in added):
        raise ValueError("it tries to replace a method")
    estimator = kind(**parameters)
    vars(estimator).update(added)
    set_state(estimator, state)
    if "n_channels" in state:  # one of this package's, and fitted
        estimator._remember_parameters()
    return estimator


def _decode(node: Any, arrays: Mapping[str, np.ndarray], classes: Classes, version: int) -> Any:
    def decode(part: Any) -> Any:
        return _decode(part, arrays, classes, version)

    if not isinstance(node, list):
        return node
    match node:
        case ["array", name]:
            return arrays[name]
        case ["scalar", name]:
            return arrays[name][()]
        case ["objects", content]:
            return np.array(decode(content), dtype=object)
        case ["list" | "tuple" as tag, content]:
            return _SEQUENCES[tag](map(decode, content))
        case ["dict", content]:
            return {decode(key): decode(part) for key, part in content}
        case ["path", content]:
            return Path(content)
        case ["random_state" | "generator" as tag, content]:
            state = decode(content)
            bits = _BIT_GENERATORS[state["bit_generator"]]()
            bits.state = state
            if tag == "generator":
                return np.random.Generator(bits)
            generator = np.random.RandomState(bits)
            generator.set_state(state)
            return generator
        case ["estimator", [name, parameters, state]] if name in classes:
            return _build(classes[name], decode(parameters), decode(state), version)
    raise ValueError(f"it holds an unknown entry, {str(node)[:60]}")


def write_archive(estimator: BaseEstimator, path: str | os.PathLike, classes: Classes) -> None:
    """Write beside the target and rename, so that a failure leaves the old file."""
    arrays: dict[str, Any] = {}
    manifest = {"format": FORMAT, "version": VERSION, "root": _encode(estimator, arrays, classes)}
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)  # a private file stays private
        draft.replace(target)


def _read_arrays(file: Any, max_bytes: int) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        declared = 0
        for entry in archive.infolist():
            with archive.open(entry) as member:
                if np.lib.format.read_magic(member) != (1, 0):
                    raise ValueError("an array has an unknown header")
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            declared += max(abs(math.prod(shape)) * max(dtype.itemsize, 1), entry.file_size)
        if declared > max_bytes:
            raise ValueError(
                f"it declares {declared:,} bytes of data, over the limit of {max_bytes:,}; "
                "raise max_bytes if you trust it"
            )
        if archive.testzip() is not None:
            raise ValueError("it fails its checksum")
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
            for name in archive.namelist()
        }


def read_archive(path: str | os.PathLike, classes: Classes, max_bytes: int = MAX_BYTES) -> Any:
    """Build the stored estimator from ``classes`` alone: nothing is unpickled or imported."""
    with open(path, "rb") as file:
        try:
            arrays = _read_arrays(file, max_bytes)
            manifest = json.loads(arrays["manifest"].tobytes()) if "manifest" in arrays else {}
            if manifest.get("format") != FORMAT:
                raise ValueError("it was not written by sklearn_csc.save")
            if manifest["version"] not in range(1, VERSION + 1):
                raise ValueError(
                    f"it has format version {manifest['version']}, and this release reads up to "
                    f"{VERSION}; upgrade sklearn_csc to open a newer file"
                )
            estimator = _decode(manifest["root"], arrays, classes, manifest["version"])
            if not isinstance(estimator, BaseEstimator):
                raise ValueError("it holds no estimator")
        except ValueError as error:
            raise ValueError(f"Cannot load {path}: {error}.") from error
        except Exception as error:  # zipfile, zlib, json and NumPy each fail in ways of their own
            raise ValueError(
                f"Cannot load {path}: it is truncated, damaged or not a file written by "
                f"sklearn_csc.save ({error!r})."
            ) from error
    return estimator
