"""The few file operations that a store needs, and their form on a local disk."""

import copy
import errno
import io
import os
import re
import secrets
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from cepmill.pipeline.errors import DamageError, StoreError

UNFINISHED = ".cepmill-unfinished-"
MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
STREAM_BYTES = 8 << 20
CACHED_BYTES = 1 << 30
"""This much of what a process writes stays in the page cache, since it may soon be read."""


class Files(ABC):
    """A tree of files, named by relative paths with `/`. It pickles, and survives a fork."""

    name: str
    """The location as messages show it, without credentials."""
    root: str | Path
    """The folder's absolute path, or the URL without credentials."""
    lease: str | None = None
    """The path of the lease under which these files are written."""

    @abstractmethod
    def open(self, path: str, start: int = 0, stop: int | None = None) -> BinaryIO:
        """A reader placed at `start`, which may count from the end, and good up to `stop`.

        Raises FileNotFoundError for a missing file, and StoreError for any other trouble.
        """

    @abstractmethod
    def create(self, path: str) -> AbstractContextManager[BinaryIO]:
        """A writer. The file appears whole and durable when the block ends, or not at all."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The finished entries of a folder, sorted; none if it does not exist."""

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """The size of every file below a folder, unfinished ones included."""

    @abstractmethod
    def delete(self, paths: Iterable[str]) -> None:
        """Remove these files, if they exist."""

    def read(self, path: str) -> bytes | None:
        """A whole file, or None if it does not exist."""
        try:
            with self.open(path) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def read_each(self, paths: Sequence[str]) -> Iterable[bytes | None]:
        """`read` of each path."""
        return map(self.read, paths)

    def write(self, path: str, data: bytes) -> None:
        """Create or replace a whole file."""
        with self.create(path) as file:
            file.write(data)

    def under(self, lease: str) -> Self:
        """The same files, to be written only while this lease is there."""
        files = copy.copy(self)
        files.lease = lease
        return files

    def require_lease(self) -> None:
        """Stop a writer whose run has ended, or which sees another folder than its run does."""
        if self.lease and self.read(self.lease) is None:
            raise StoreError(
                f"this run's lease is gone from {self.name}: the store was moved or deleted, or "
                "`gc` took the run for dead while it was paused. Run it again to continue"
            )

    def _inside(self, path: str) -> str:
        """Paths come from records too, and a record may come from anyone."""
        if ".." in path and ".." in re.split(r"[/\\]", path):
            raise DamageError(f"{self.name} names a path outside itself: {path!r}")
        return path

    def _refusal(self, error: OSError) -> StoreError:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return StoreError(
                f"the disk that holds {self.name} is full ({error.strerror}). What was stored is "
                "intact: free some space and run again to continue"
            )
        return StoreError(f"cannot use the store {self.name}: {error.strerror or error}")


def files_at(location: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Files:
    """The files at a path or an fsspec URL."""
    text = os.fspath(location).removeprefix("file://")
    if "://" not in text:
        return LocalFiles(text)
    from cepmill.pipeline.store.remote import RemoteFiles

    return RemoteFiles(text, options or {})


class LocalFiles(Files):
    """A folder. A file is written under a temporary name, synced and renamed."""

    def __init__(self, folder: str):
        self.root: Path = Path(folder).expanduser().absolute()
        self.name = folder
        self._prefix = f"{self.root}{os.sep}"

    def _path(self, path: str) -> Path:
        return Path(self._prefix + self._inside(path))

    def open(self, path: str, start: int = 0, stop: int | None = None) -> BinaryIO:
        try:
            file = io.FileIO(self._prefix + self._inside(path))
        except MISSING:
            raise FileNotFoundError(errno.ENOENT, "no such file", path) from None
        except OSError as error:
            raise self._refusal(error) from error
        file.seek(start if start >= 0 else max(0, os.fstat(file.fileno()).st_size + start))
        return file

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        target = self._path(path)
        unfinished = target.with_name(UNFINISHED + secrets.token_hex(8))
        try:
            made = [folder for folder in target.parents if not folder.exists()]
            target.parent.mkdir(parents=True, exist_ok=True)
            with _Streamed(io.FileIO(unfinished, "w")) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(target)
            for entry in (target, *made):
                _sync_folder(entry.parent)
        except OSError as error:
            raise self._refusal(error) from error
        finally:
            with suppress(OSError):
                unfinished.unlink()
                if path.startswith("packs/"):  # a pack's folder has no other writer
                    target.parent.rmdir()

    def names(self, folder: str) -> list[str]:
        try:
            entries = [entry.name for entry in self._path(folder).iterdir()]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._refusal(error) from error
        return sorted(name for name in entries if not name.startswith(UNFINISHED))

    def sizes(self, folder: str) -> dict[str, int]:
        def unless_gone(error: OSError) -> None:
            if not isinstance(error, MISSING):
                raise self._refusal(error) from error

        found = {}
        for parent, _, names in os.walk(self._path(folder), onerror=unless_gone):
            for name in names:
                with suppress(FileNotFoundError):
                    file = Path(parent, name)
                    found[file.relative_to(self.root).as_posix()] = file.lstat().st_size
        return found

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            try:
                self._path(path).unlink(missing_ok=True)
            except OSError as error:
                raise self._refusal(error) from error
            # Top folders stay for runs that are about to write there. So do the steps' folders,
            # but for `gc`, which knows that no run uses them.
            with suppress(OSError):
                for parent in Path(path).parents[: -3 if self.lease else -2]:
                    (self.root / parent).rmdir()


class _Streamed(io.BufferedWriter):
    """Sends a large file to the disk as it grows, so that the last sync has little to wait for.

    Past `CACHED_BYTES` it also frees the page cache behind it, or features would push all else out.
    """

    _unsent = _sent_by_process = 0

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._unsent += count
        if sys.platform == "linux" and self._unsent >= STREAM_BYTES:
            _Streamed._sent_by_process += self._unsent
            start = 0 if self._sent_by_process > CACHED_BYTES else self.tell() - self._unsent
            with suppress(OSError):  # Linux starts to write the dirty pages, and frees the others
                os.posix_fadvise(self.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
            self._unsent = 0
        return count


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
