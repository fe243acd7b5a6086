"""The import paths that the released manual and examples taught, and the flags that the released tools took."""

import pkgutil
from pathlib import Path

import pytest

from nibble_tools import driver
from support.command_line import attempt

TAUGHT = {
    "nibble": """Error InternalError __version__ allocate_gpu argument argument_from_pointer autocast_fp8
        create_argument fill_argument from_gpu generate_argument get_onnx_operators get_target gpu_sync instruction_ref
        load load_buffer macro module op parse_onnx parse_onnx_buffer parse_tf program quantize_bf16 quantize_fp8
        quantize_fp16 quantize_int8 quantize_mxfp4 save save_buffer shape shape.dynamic_dimension
        shape.type_t.float_type target to_gpu onnx.backend provider.register""",
    "nibble.embedding": """Argument Binary Launch Pointer add_backend_pipeline add_high_level_pipeline get_binary
        problem_key register_dialects set_perf_config shaped_type tuning_space""",
    "nibble.graph": "ElementType Module Shape Value ops",
    "nibble.graph.value": "parameter",
    "nibble.onnx.backend": "is_compatible prepare run_model run_node supports_device",
    "nibble.onnx.check": "check",
    "nibble.onnx.coverage": "",
    "nibble.onnx.parser": "parses",
    "nibble.passes.qdq": "simplify_qdq",
    "nibble.passes.rewriting": "Pass rewrite",
    "nibble.provider": "register",
    "nibble.pytorch": "Report backend",
    "nibble.text": "",
    "nibble.translate.from_mlir": "raise_function",
    "nibble.translate.to_mlir": "add_function",
    "nibble_dialects": "Diagnostic create_context irdl_text parse register to_text verify",
    "nibble_dialects.traversal": "walk",
    "nibble_runtime": "Error InternalError Program __version__ load",
    "nibble_runtime.emulator": "CHIPS Counters Fault Gpu Kernel",
    "nibble_tools.driver": "main",
}

_LINES = (Path(__file__).with_name("Inputs") / "flags.txt").read_text().splitlines()
FLAGS = {tool: flags.split() for tool, flags in (line.split(": ") for line in _LINES)}


@pytest.mark.parametrize("module", TAUGHT)
def test_the_names_of_a_module_import(module):
    assert pkgutil.resolve_name(f"{module}:").__name__ == module
    for name in TAUGHT[module].split():
        assert pkgutil.resolve_name(f"{module}:{name}") is not None


@pytest.mark.parametrize("tool", [tool for tool in FLAGS if tool != "nibble-opt"])
def test_a_command_takes_its_flags(tool):
    parser = driver.build_parser()
    for command in tool.split()[1:]:
        parser = parser.commands[command]
    assert [flag for flag in FLAGS[tool] if flag not in parser._option_string_actions] == []


def test_nibble_opt_takes_its_flags_and_passes():
    listed = " ".join(attempt(flag, tool="nibble-opt").text for flag in ("--help", "--list-passes"))
    known = {word.strip("[],") for word in listed.split()}
    assert [flag for flag in FLAGS["nibble-opt"] if flag not in known] == []
