"""The layouts that the provider assumes, against ONNX Runtime's headers in the folder `ONNXRUNTIME_INCLUDE`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nibble.provider import abi, plugin, shim, values
from nibble.provider.values import OrtElementType

METHODS = {
    ("Factory", "OrtEpFactory"): """GetName GetVendor GetSupportedDevices CreateEp ReleaseEp GetVendorId GetVersion
        CreateAllocator ReleaseAllocator CreateDataTransfer IsStreamAware""",
    ("Provider", "OrtEp"): "GetName GetCapability Compile ReleaseNodeComputeInfos",
    ("Computation", "OrtNodeComputeInfo"): "CreateState Compute ReleaseState",
}


def claims():
    for table, places in abi.POSITIONS.items():
        yield from (f"offsetof({table}, {name}) == {place} * sizeof(void *)" for name, place in places.items())
    for (ours, theirs), names in METHODS.items():
        yield f"sizeof({ours}) >= sizeof({theirs})"
        yield from (f"offsetof({ours}, {name}) == offsetof({theirs}, {name})" for name in names.split())
    yield from (f"ORT_OP_ATTR_{type.name} == {type.value}" for type in values.AttributeType)
    drop = plugin._FusionOptions.drop_constant_initializers
    yield f"offsetof(OrtNodeFusionOptions, drop_constant_initializers) == {drop.offset}"
    yield f"ORT_FAIL == {plugin._FAIL} && OrtHardwareDeviceType_CPU == {plugin._CPU}"
    yield f"ONNX_TYPE_TENSOR == {values._TENSOR}"
    header = Path(os.environ["ONNXRUNTIME_INCLUDE"], "onnxruntime_c_api.h").read_text()
    for name in sorted(set(re.findall(r"ONNX_TENSOR_ELEMENT_DATA_TYPE_(\w+)", header))):
        yield f"ONNX_TENSOR_ELEMENT_DATA_TYPE_{name} == {OrtElementType[name].value}"


@pytest.mark.skipif("ONNXRUNTIME_INCLUDE" not in os.environ, reason="the wheel of onnxruntime has no headers")
def test_the_layouts_match_the_headers():
    lines = ["#include <stddef.h>", "#include <onnxruntime_c_api.h>", shim.SOURCE.read_text()]
    Path("check.c").write_text("\n".join([*lines, *(f'_Static_assert({claim}, "");' for claim in claims())]))
    options = [*shim.DEFINITIONS, "-I", os.environ["ONNXRUNTIME_INCLUDE"], "-c", "check.c"]
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *options], check=True)
