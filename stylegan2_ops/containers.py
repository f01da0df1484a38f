"""The files that hold tensors: pickles, torch's two containers, safetensors and NumPy's. No code in them is run.

A pickle names functions and classes to call. Those that make tensors, numbers and dicts are written anew below, and
every other name gives an inert `Record`. torch.load would refuse a whole file over one such name.
"""

import io
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from .files import UserError, out_of_memory, reason

OLD_CONTAINER = 0x1950A86A20F9469CFC6C  # the first thing that torch pickles into one
STORAGES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


class Record(dict[Any, Any]):
    """Stands in for any object. It only holds the arguments, items and state that it is given."""

    args: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "Record":
        return Record(*args)

    append = extend = add = __call__  # for subclasses of list and set


def as_tensor(x: Any) -> Tensor:
    """From a tensor, a number or a pickled NumPy array."""
    if not isinstance(x, Record):
        return torch.as_tensor(x)
    if x.state is None:  # protocol 5
        data, dtype, shape, order = x.args
    else:
        _, shape, dtype, fortran, data = x.state
        order = "F" if fortran else "C"
    return torch.tensor(np.frombuffer(data, dtype.args[0]).reshape(shape, order=order))


def number(dtype: Record, data: bytes) -> Any:
    """A NumPy scalar, as Python's own kind."""
    return np.frombuffer(data, dtype.args[0]).item() if data and dtype.args[0][0] in "biufU" else None


def reconstruct(_: Any, base: Any, items: Any) -> Record:
    """Protocols 0 and 1 give a dict's subclass its items in this way."""
    record = Record()
    record.update(items if isinstance(items, dict) else {})
    return record


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "_codecs", "encode":
                return lambda text, _: text.encode("latin1")
            case "copyreg" | "copy_reg", "_reconstructor":
                return reconstruct
            case "numpy", "scalar":
                return number
            case "torch", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: storage.as_strided(shape, strides, offset)
            case "torch", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch", "_rebuild_from_type_v2":  # a tensor with attributes. `rebuild` can only be one of these cases
                return lambda rebuild, _, arguments, attributes: rebuild(*arguments)
            case "torch", "_load_from_bytes":
                return lambda data: read_pickle(io.BytesIO(data))
            case "torch", _ if name in STORAGES:
                return STORAGES[name]
        return Record


def unpickle(file: BinaryIO, storage: Callable[[torch.dtype, str, int], Tensor] | None = None) -> Any:
    """The next pickle in a file. `storage(dtype, key, length)` gives the numbers that torch keeps outside it."""
    start = file.tell()
    if any(op.name.endswith("PUT") and (index or 0) > n for n, (op, index, _) in enumerate(pickletools.genops(file))):
        raise ValueError("it refers to an object that it lacks")  # pickle would allocate up to that index
    file.seek(start)

    class WithStorage(Unpickler):
        def persistent_load(self, saved: Any) -> Any:
            if saved[0] != "storage" or storage is None:
                return Record  # the old container keeps each module's source code here
            _, dtype, key, _, length, *_ = saved
            return storage(dtype if isinstance(dtype, torch.dtype) else torch.uint8, key, length)

    return WithStorage(file, encoding="latin1").load()


def read_pickle(file: io.BytesIO) -> Any:
    """A plain pickle, or torch's old container: five pickles in a row, and then each storage's length and bytes."""
    content = unpickle(file)
    if not isinstance(content, int) or content != OLD_CONTAINER:
        return content
    storages: dict[str, Tensor] = {}
    unpickle(file), unpickle(file)  # the version and the platform
    content = unpickle(file, lambda dtype, key, length: storages.setdefault(key, torch.empty(length, dtype=dtype)))
    for key in unpickle(file):
        numbers = storages.pop(key).view(torch.uint8).numpy()
        if len(file.read(8)) + file.readinto(numbers.data) != 8 + len(numbers):
            raise EOFError("it ends early")
    if storages:
        raise ValueError("some numbers are missing")
    return content


def read_zip(archive: zipfile.ZipFile) -> Any:
    """torch's present container, or NumPy's .npz. Reading a member verifies its checksum."""
    names = archive.namelist()
    if all(name.endswith(".npy") for name in names):
        return {name[:-4]: read_array(io.BytesIO(archive.read(name))) for name in names}
    index = next((name for name in names if name.endswith("/data.pkl")), None)
    if index is None:
        raise UserError("a zip archive, not a checkpoint; unpack it")

    def storage(dtype: torch.dtype, key: str, length: int) -> Tensor:
        data = bytearray(archive.read(f"{index[:-4]}/{key}"))
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)

    return unpickle(io.BytesIO(archive.read(index)), storage)


def read_array(file: BinaryIO) -> Any:
    """An .npy file. For a dict, NumPy writes a pickle after the header's line."""
    if b"'|O'" not in file.read(10) + file.readline():
        file.seek(0)
        return torch.tensor(np.load(file, allow_pickle=False))
    (content,) = unpickle(file).state[-1]
    return content


def read(path: str | Path) -> Any:
    """What a file holds, told by its first bytes."""
    with Path(path).expanduser().open("rb") as file:
        head = file.read(64)
        file.seek(0)
        if head.lstrip().startswith(b"<") or b"git-lfs" in head:
            kind = "a Git LFS pointer" if b"git-lfs" in head else "a web page"
            raise UserError(f"{kind}, not a checkpoint; download it again")
        try:
            if head[4:10] == b'\0\0\0\0{"':
                return safetensors.torch.load(file.read())
            if head.startswith(b"PK"):
                return read_zip(zipfile.ZipFile(file))
            return (read_array if head.startswith(b"\x93NUMPY") else read_pickle)(io.BytesIO(file.read()))
        except Exception as error:
            if isinstance(error, UserError) or out_of_memory(error):
                raise
            known = head.startswith((b"PK", b"\x80", b"\x93NUMPY"))
            raise UserError(
                f"damaged or cut short ({reason(error)})" if known else "empty, or not a checkpoint"
            ) from error
