"""Turns a float ONNX model into an MXFP4 one. ONNX is imported only when that is asked for."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from nibble.devtools.quantization.recipe import Recipe
from nibble.frontends.onnx.options import ImportOptions
from nibble.targets import Target, default_target, get_target

if TYPE_CHECKING:
    from nibble.devtools.quantization.workflow import Quantized
    from nibble.frontends.onnx.source import Origin


def quantize_mxfp4(
    model: "Origin",
    output: str | PathLike[str] | None = None,
    *,
    method: str | None = None,
    activations: str | None = None,
    include: Iterable[str] | str = (),
    exclude: Iterable[str] | str = (),
    calibration: Iterable[Mapping[str, ArrayLike]] | Mapping[str, ArrayLike] = (),
    target: Target | str | None = None,
    map_input_dims: Mapping[str, Sequence[int]] = {},
) -> "Quantized":
    """Quantises a model, given as a path, bytes or a `ModelProto`, and writes it to `output` if that is given.

    `calibration` holds inputs as `program.run` takes them. `target` and `map_input_dims` bear only on the report.
    """
    from nibble.devtools.quantization.workflow import quantize
    from nibble.frontends.onnx.source import read

    batches = [calibration] if isinstance(calibration, Mapping) else list(calibration)
    recipe = Recipe.of(method, activations, include, exclude, calibrated=bool(batches))
    options = ImportOptions(map_input_dims=map_input_dims)
    target = get_target(target) if isinstance(target, str) else target or default_target()
    result = quantize(read(model, options), recipe, batches, target, options)
    if output is not None:
        result.save(Path(output))
    return result
