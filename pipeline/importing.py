"""Imports the stage that a recipe names as `module:Class`, from its file as that now stands."""

import atexit
import gc
import importlib
import sys
import sysconfig
import traceback
from collections.abc import Collection, Sequence
from pathlib import Path

from cepmill.pipeline.usercode import edited_files, is_installed, keyed_files, modules_of

_named: set[Path] = set()
"""The files behind the stages that recipes have named in this process."""


def import_named(module: str, attribute: str, homes: Sequence[Path]) -> object:
    """Look in `homes` first, then on Python's path.

    Python keeps one module of each name. So one that was edited, or that a recipe in another folder
    named, is imported again.
    """
    atexit.unregister(gc.freeze)  # the command's quick exit would not flush the module's open files
    home = next((home for home in homes if _file_in(home, module)), None)
    # The folders stay on the path, for late imports and for local workers.
    sys.path.extend(str(other) for other in homes if str(other) not in sys.path)
    importlib.invalidate_caches()
    if home:
        sys.path[:] = [str(home), *(entry for entry in sys.path if entry != str(home))]
        live = modules_of(_named).items()
        if any(_file_in(home, name) not in (None, file.resolve()) for name, file in live):
            _forget(_named)
            _named.clear()
    imported = importlib.import_module(module)
    if home and Path(imported.__file__ or "").resolve() != (own := _file_in(home, module)):
        raise ImportError(f"rename {own}, since Python has another module called {module!r}")
    found = getattr(imported, attribute)
    if edited_files(found):
        _forget({*keyed_files(found), Path(imported.__file__ or "")})
        found = getattr(importlib.import_module(module), attribute)
    _named.update(keyed_files(found))
    return found


def blame(error: BaseException) -> str:
    """The error in one line, with the last line of the user's own code that led to it."""
    library, package = sysconfig.get_path("stdlib"), str(Path(__file__).parent.parent)
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((library, package, "<"))
        and not is_installed(Path(frame.filename))
    ]
    where = f" ({own[-1].filename}, line {own[-1].lineno}: {own[-1].line})" if own else ""
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}{where}"


def _file_in(home: Path, module: str) -> Path | None:
    stem = module.replace(".", "/")
    files = (Path(f"{home}/{stem}{ending}") for ending in ("/__init__.py", ".py"))
    return next((file.resolve() for file in files if file.is_file()), None)


def _forget(files: Collection[Path]) -> None:
    """Whole packages go, since a package keeps its modules as attributes."""
    packages = {name.partition(".")[0] for name in modules_of(files)}
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
