"""Source for programs that use files through libc, as a native library does."""

LIBC = """
import ctypes, os, pathlib, subprocess

libc, here = ctypes.CDLL(None), os.path.abspath
libc.opendir.restype = libc.readdir.restype = ctypes.c_void_p

def read(path):
    if (descriptor := libc.open(os.fsencode(path), os.O_RDONLY)) >= 0:
        with open(descriptor, "rb") as file:
            return file.read()

def write(path, data, how=os.O_TRUNC):
    descriptor = libc.open(os.fsencode(path), os.O_WRONLY | os.O_CREAT | how, 0o644)
    return descriptor >= 0 and libc.write(descriptor, data, len(data)) == len(data) and not libc.close(descriptor)

def append(path, data): return write(path, data, os.O_APPEND)
def mkdir(path): return not libc.mkdir(os.fsencode(path), 0o755)
def unlink(path): return not libc.unlink(os.fsencode(path))
def rename(old, new): return not libc.rename(os.fsencode(old), os.fsencode(new))

def listing(path):
    folder, names = ctypes.c_void_p(libc.opendir(os.fsencode(path))), []
    while entry := libc.readdir(folder):
        names.append(ctypes.string_at(entry + 19).decode())
    libc.closedir(folder)
    return sorted(set(names) - {".", ".."})

def shell(line):
    done = subprocess.run(line, shell=True, capture_output=True)
    return done.returncode, done.stdout

def attempt(action):
    try:
        return action()
    except OSError as error:
        return type(error).__name__
"""

# Runs its arguments with fanotify_init and unshare denied, as Docker's default profile has them.
WITHOUT_FANOTIFY = """
import ctypes, os, struct, sys
denied = {"x86_64": (300, 272), "aarch64": (262, 97)}[os.uname().machine]
steps = [(0x20, 0, 0, 0), (0x15, 2, 0, denied[0]), (0x15, 1, 0, denied[1]), (6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50001)]
code, libc = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps)), ctypes.CDLL(None)
assert not libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0)))
assert not libc.prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(code)))
os.execv(sys.argv[1], sys.argv[1:])
"""
