"""Builds and loads `shim.c`."""

import atexit
import ctypes
import platform
import subprocess
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from nibble.compilation import cache
from nibble.programs.context import PROVIDER
from nibble_runtime import __version__
from nibble_runtime.errors import Error, InternalError

API_VERSION = 24
"""The version of ONNX Runtime's C API that the provider uses. Later versions only add to it."""

SOURCE = Path(__file__).with_name("shim.c")
DEFINITIONS = (f'-DNAME="{PROVIDER}"', f'-DVERSION="{__version__}"', f"-DAPI_VERSION={API_VERSION}")

_loaded: list[ctypes.CDLL] = []


def install(path: Path, callbacks: Sequence[object]) -> None:
    """Puts the library at `path`, and loads it. `callbacks` are in the order of its `struct Callbacks`."""
    code = _library()
    try:
        path.write_bytes(code)
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"cannot load the provider ({error}); TMPDIR must name a folder that code may run from") from None
    addresses = [ctypes.cast(callback, ctypes.c_void_p) for callback in callbacks]  # type: ignore[arg-type]
    library.nibble_connect((ctypes.c_void_p * len(addresses))(*addresses))
    atexit.register(library.nibble_disconnect)
    _loaded.append(library)


def new(kind: str) -> int:
    """The address of a new `provider` or `computation`, which ONNX Runtime is to release."""
    if not (address := ctypes.CFUNCTYPE(ctypes.c_void_p)((f"nibble_new_{kind}", _loaded[-1]))()):
        raise MemoryError
    return int(address)


def _library() -> bytes:
    entry = f"{sha256(repr((SOURCE.read_bytes(), DEFINITIONS, platform.machine())).encode()).hexdigest()}.library"
    if (code := cache.read(entry)) is None:
        cache.write(entry, code := _build())
    return code


def _build() -> bytes:
    """Compiles and links the shim without libc, which zig would first have to build. The process has one already."""
    if not find_spec("ziglang"):
        raise Error("the provider's library is not in the kernel cache, and building it needs ziglang")
    target = f"--target={platform.machine()}-linux-gnu"
    steps = [
        ["clang", target, "-O1", "-fPIC", "-nostdinc", *DEFINITIONS, "-c", str(SOURCE), "-o", "shim.o"],
        ["ld.lld", "-shared", "shim.o", "-o", "shim.so"],
    ]
    with TemporaryDirectory(prefix="nibble-") as folder:
        for step in steps:
            result = subprocess.run([str(files("ziglang") / "zig"), *step], cwd=folder, capture_output=True, text=True)
            if result.returncode:
                raise InternalError(f"building the provider's library failed: {result.stderr.strip()}")
        return Path(folder, "shim.so").read_bytes()
