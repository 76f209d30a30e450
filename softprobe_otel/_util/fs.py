"""Removes files and folders, whatever their modes."""

import os
import shutil


def remove(path: str) -> None:
    """Remove a file, a link or a whole folder, if there is one."""
    if os.path.isdir(path) and not os.path.islink(path):
        for folder, inner, _ in os.walk(path):  # a folder that was made read-only cannot be emptied
            for one in (folder, *(os.path.join(folder, name) for name in inner)):
                if not os.path.islink(one) and not os.access(one, os.R_OK | os.W_OK | os.X_OK):
                    os.chmod(one, 0o700)
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
