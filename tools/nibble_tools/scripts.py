"""Runs a Python file that builds a program, as `migraphx-driver` does. The file can do whatever Python can."""

import builtins
import math
import sys
import traceback
from contextlib import redirect_stdout
from typing import Any

import nibble
from nibble import text
from nibble.api.programs import program
from nibble.programs.sources import Source
from nibble_runtime.errors import Error, InternalError

_CONSTANTS = {"true": True, "false": False, "null": None, "inf": math.inf, "nan": math.nan}
"""Extra globals of a script, since MIGraphX prints attributes as JSON, and literals as C++ does."""


def run_script(content: bytes, name: str) -> Source:
    """Runs a script and returns the program that it leaves in `p`, or else its only one. Its output goes to stderr."""
    names: dict[str, Any] = {"__name__": "__main__", "__file__": name, "migraphx": nibble, **_CONSTANTS}
    names["__builtins__"] = vars(builtins) | {"__import__": _import}
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(text.decode(content), name, "exec"), names)
    except InternalError:
        raise
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code:
            raise Error(_located(error, name)) from None
    found = {id(x): x for x in ([names["p"]] if isinstance(names.get("p"), program) else names.values())}
    match [x for x in found.values() if isinstance(x, program)]:
        case [only]:
            return only._source()
        case programs:
            raise Error(f"{name}: the script must leave a program in `p`, but leaves {len(programs)} under other names")


def _import(name: str, *arguments: Any, **keywords: Any) -> Any:
    return builtins.__import__("nibble" if name == "migraphx" else name, *arguments, **keywords)


def _located(error: BaseException, name: str) -> str:
    if isinstance(error, SyntaxError) and error.filename == name:
        return f"{name}:{error.lineno}: {error.msg}"
    lines = [f":{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__) if frame.filename == name]
    return f"{name}{''.join(lines[-1:])}: {error if isinstance(error, Error) else f'{type(error).__name__}: {error}'}"
