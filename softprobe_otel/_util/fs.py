"""Removes files and folders, whatever their modes."""

from softprobe_otel._util.real_os import os, remove_tree


def remove(path: str) -> None:
    """Remove a file, a link or a whole folder, if there is one."""
    if os.path.isdir(path) and not os.path.islink(path):
        remove_tree(path)
    elif os.path.lexists(path):
        os.unlink(path)
