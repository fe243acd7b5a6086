"""Keeps the models under build/models. It does not import the compiler."""

from pathlib import Path

import onnx

from recipes import OPEN_MODELS, RECIPES, SEED
from skeletons import draw_weights, strip_weights

MODELS = Path(__file__).resolve().parents[1] / "build" / "models"


def model_path(name: str, random_weights: bool) -> Path:
    """The model's file, which is made if it is missing."""
    path = MODELS / ("random" if random_weights else "") / f"{name}.onnx"
    if not path.exists():
        _save(_from_skeleton(name) if random_weights else RECIPES[name].make(False), path)
    return path


def open_model_path(name: str) -> Path:
    """The file of one of `OPEN_MODELS`, which is made if it is missing."""
    if not (path := MODELS / f"{name}.onnx").exists():
        _save(OPEN_MODELS[name](), path)
    return path


def _from_skeleton(name: str) -> onnx.ModelProto:
    path = MODELS / "skeletons" / f"{name}.onnx"
    if not path.exists():
        strip_weights(model := RECIPES[name].make(True))
        _save(model, path)
    draw_weights(model := onnx.load(path), SEED)
    return model


def _save(model: onnx.ModelProto, path: Path) -> None:
    """A file appears only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, unfinished := path.with_suffix(".unfinished.onnx"))
    unfinished.replace(path)
