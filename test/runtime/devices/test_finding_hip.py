"""Which `libamdhip64` is loaded. Each case is a process of its own, with copies of the stand-in in the usual places."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.hip import ZIG

PLACES = {
    "pytorch": "site/torch/lib/libamdhip64.so",
    "wheel": "site/_rocm_sdk_core/lib/libamdhip64.so.7",
    "variable": "rocm/lib/libamdhip64.so.6",
    "system": "system/libamdhip64.so.7",
    "default": "opt/lib/libamdhip64.so.7",
}

SCRIPT = """
import ctypes, pathlib, sys
import nibble_runtime
from nibble_runtime.devices import hip_library
hip_library.SYSTEM_ROOT, hip_library.KERNEL_DRIVER = pathlib.Path("opt"), pathlib.Path("kfd")
{before}
try:
    hip_library.load()
except nibble_runtime.Error as error:
    print(type(error).__name__, error)
assert "torch" not in sys.modules
{after}
print(*sorted({{line.split()[5] for line in open("/proc/self/maps") if "libamdhip64" in line}}))
"""


@pytest.fixture(autouse=True)
def install(library, in_empty_folder):
    """Puts the stand-in at a path, beside a PyTorch that loads its own libraries as it is imported."""
    if subprocess.run([sys.executable, "-c", SCRIPT.format(before="", after="")], capture_output=True).stdout.count(
        b"/"
    ):
        pytest.skip("this machine has a real HIP, which the cases would find")
    Path("site/torch/lib").mkdir(parents=True)
    script = "import ctypes, glob\nfor path in glob.glob(__path__[0] + '/lib/*.so'): ctypes.CDLL(path)\n"
    Path("site/torch/__init__.py").write_text(script)

    def copy(place):
        (path := Path(place).resolve()).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(library, path))

    return copy


def outcome(before="", after=""):
    """Any error, and then every copy of HIP that the process holds."""
    path = os.pathsep.join([str(Path("site").resolve()), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "ROCM_PATH": "rocm", "LD_LIBRARY_PATH": "system"}
    command = [sys.executable, "-c", SCRIPT.format(before=before, after=after)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("first", range(len(PLACES)), ids=PLACES)
def test_the_places_are_tried_in_order(install, first):
    wanted, *_ = map(install, list(PLACES.values())[first:])
    assert outcome(after="import torch") == wanted


@pytest.mark.parametrize("name", ["libamdhip64.so.6.2.60204", "libamdhip64-3f9a1c0b.so"])
def test_the_one_that_is_loaded_comes_before_all(install, name):
    list(map(install, PLACES.values()))
    loaded = install(f"elsewhere/{name}")
    assert outcome(before=f"ctypes.CDLL({loaded!r})") == loaded


def test_the_rocm_package_is_asked_for_its_library(install):
    install("site/_rocm_sdk_core_a/lib/libamdhip64.so.7")
    wanted = install("site/_rocm_sdk_core_b/lib/libamdhip64.so.7")
    Path("site/rocm_sdk.py").write_text(f"def find_libraries(name): return {{'amdhip64': [{wanted!r}]}}[name]")
    assert outcome() == wanted


def test_a_pytorch_built_from_source_brings_the_hip_that_it_is_linked_to(install):
    install(PLACES["variable"])
    linked = Path(install("built/libamdhip64.so.7"))
    flags = ["-shared", f"-L{linked.parent}", f"-l:{linked.name}", "-rpath", linked.parent]
    subprocess.run([ZIG, "ld.lld", *flags, "-o", "site/torch/lib/libc10_hip.so"], check=True)
    assert outcome(after="import torch") == str(linked)


def test_nothing_takes_the_place_of_pytorch_s_if_that_is_broken(install):
    install(PLACES["system"])
    Path(PLACES["pytorch"]).write_text("damaged")
    [message] = outcome().splitlines()
    assert message.startswith(f"Error cannot load {Path(PLACES['pytorch']).resolve()}: ")


def test_a_broken_rocm_is_passed_over_and_named_if_there_is_no_other(install):
    Path(broken := install(PLACES["variable"])).write_text("damaged")
    assert outcome().startswith(f"Error cannot load {broken}: ")
    assert install(PLACES["system"]) == outcome()


def test_a_gpu_without_hip_is_told_from_no_gpu():
    assert outcome().startswith("NotInstalled")
    Path("kfd").touch()
    assert outcome().startswith("Error there is an AMD GPU, but HIP (libamdhip64.so) was not found")
