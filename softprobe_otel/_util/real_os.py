"""Private copies of `os` and `os.path`, for the package's own files.

A program may replace `os.write`, `os.path.exists` or `open`, as `mock.patch`, pyfakefs and blockbuster do, and our
instrumentors replace them too. These copies are not in `sys.modules`, so no patch reaches them. Code that uses them
treats a `Path` as a value only, since its methods go through the shared `os`.
"""

import builtins
import sys
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder
from importlib.util import module_from_spec
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

_NATIVE = ("posix", "nt", "fcntl", "msvcrt", "select")
_PYTHON = ("os", "posixpath", "ntpath", "genericpath")
_copies: dict[str, Any] = {}


def private_copy(name: str) -> Any:
    """Return our own instance of one of the standard library's low-level modules. Raises ImportError."""
    if name not in _copies:
        spec = BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name) or PathFinder.find_spec(name)
        if spec is None:
            raise ImportError(name)
        loader: Any = spec.loader
        if name in _NATIVE:
            module = module_from_spec(spec)
            loader.exec_module(module)
            _copies[name] = module
        else:
            module = _copies[name] = ModuleType(f"{__name__}.{name}")
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
            exec(loader.get_code(name), vars(module))
    return _copies[name]


def _import(name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
    if name in (*_NATIVE, *_PYTHON, "os.path"):
        return private_copy(name)
    if name == "sys" and "os.path" not in _copies:  # `os` is about to put its `path` in sys.modules
        return SimpleNamespace(**vars(sys) | {"modules": _copies})
    return builtins.__import__(name, scope, local, names, level)


if TYPE_CHECKING:
    import os as os
    from io import BufferedRandom
else:
    os = private_copy("os")
    os.sys = os.path.sys = sys
    vars(os)["environ"] = sys.modules["os"].environ  # and not a copy from the time of this import

# Looked up by descent and not by name, since the names in `io` may be patched already.
_io: Any = sys.modules["_io"]
_classes = {
    kind.__name__: kind
    for kind in (*_io._BufferedIOBase.__subclasses__(), *_io._RawIOBase.__subclasses__())
    if kind.__module__ == "_io"
}


def open_file(file: "int | str | bytes | os.PathLike[str]", mode: str = "rb") -> "BufferedRandom":
    """Open a path or a descriptor like `open`, in a binary mode."""
    raw = _classes["FileIO"](file, mode, opener=lambda path, flags: os.open(path, flags, 0o666))
    kind = "BufferedRandom" if "+" in mode else "BufferedReader" if "r" in mode else "BufferedWriter"
    buffered: BufferedRandom = _classes[kind](raw)
    return buffered


def read_file(path: "str | os.PathLike[str]") -> bytes:
    """Return a file's content."""
    with open_file(path) as file:
        return file.read()


def write_file(path: "str | os.PathLike[str]", content: bytes) -> None:
    """Create or replace a file's content."""
    with open_file(path, "wb") as file:
        file.write(content)


def remove_tree(path: "str | os.PathLike[str]") -> None:
    """Remove a folder of ours with all that is in it, whatever the modes. No link is followed."""
    folders = [os.fspath(path)]
    for folder in folders:
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            os.chmod(folder, 0o700)
        with os.scandir(folder) as entries:
            for entry in list(entries):
                folders.append(entry.path) if entry.is_dir(follow_symlinks=False) else os.unlink(entry.path)
    for folder in reversed(folders):
        os.rmdir(folder)


def is_open_on(descriptor: int, identity: "os.stat_result | None") -> bool:
    """Return whether a descriptor of ours still leads to its file. A program may close them all, and open others."""
    try:
        return identity is not None and os.path.samestat(os.fstat(descriptor), identity)
    except OSError:
        return False


def is_private(folder: "str | os.PathLike[str]") -> bool:
    """Return whether the path is a real folder that only this user can enter. Raises OSError."""
    status = os.lstat(folder)
    return os.name != "posix" or (status.st_uid == os.getuid() and status.st_mode & 0o170077 == 0o040000)
