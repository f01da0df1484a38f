"""Reading and writing files so that a failure names the file and its cause, and loses nothing."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


class UserError(Exception):
    """A problem that the user can fix. The command line prints it as one line."""


def reason(error: BaseException) -> str:
    if out_of_memory(error):
        return "out of memory"
    return getattr(error, "strerror", None) or str(error).strip().partition("\n")[0][:200] or type(error).__name__


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error)


@contextmanager
def reading(name: str | Path) -> Iterator[None]:
    """A strange file can make a parser raise anything, so every error in the block is reported against the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    except Exception as error:
        raise UserError(f"{name} could not be read: {reason(error)}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields an open file, which takes `path`'s place only once it is whole and on the disk."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps the system's error
        if not isinstance(cause, OSError):
            raise
        raise UserError(f"{path} could not be written: {reason(cause)}") from cause
    finally:
        if os.path.exists(partial):
            partial.unlink()


def new_files(folder: str | Path, names: list[str]) -> list[Path]:
    """Make the folder, and refuse to overwrite anything in it."""
    out = Path(folder).expanduser()
    paths = [out / name for name in names]
    if taken := next((path for path in paths if os.path.lexists(path)), None):
        raise UserError(f"{taken} exists and would be overwritten; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    return paths
