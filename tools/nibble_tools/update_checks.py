"""`nibble-update-checks`: writes a lit test's CHECK lines anew, from what its RUN lines print."""

import argparse
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from nibble import Error
from nibble_runtime.atomic import write_atomically
from nibble_tools import output
from nibble_tools.check_lines import directives
from nibble_tools.failures import Status, guarded

_RUN = re.compile(r"(?P<leader>.*?)RUN:(?P<command>.*)")
_SUFFIX = r"(?:-(?:NEXT|SAME|NOT|DAG|LABEL|EMPTY|COUNT-\d+))?(?:\{LITERAL\})?"
_UNUSED = [("-NOT", "(other prefixes check these outputs)")]
"""A placeholder directive, since FileCheck refuses a prefix that has none."""

_PRELUDE = r"""set -o pipefail
not() { ! "$@"; }
FileCheck() { local call; call=$(mktemp "$CALLS/XXXXXX") && printf '%s\0' "$@" > "$call.words" && cat > "$call"; }
"""
"""Shell functions for RUN lines. In place of checking, `FileCheck` records its arguments and its input."""


@dataclass(frozen=True)
class _Run:
    prefixes: tuple[str, ...]
    output: str


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    description = "Run the RUN lines of lit tests, and replace their CHECK lines with ones that match the output."
    parser = argparse.ArgumentParser("nibble-update-checks", description=description, allow_abbrev=False)
    parser.add_argument("tests", nargs="+", type=Path, metavar="TEST")
    tests = parser.parse_args(words).tests
    return max(guarded(partial(_update, test), [parser.prog, str(test)]) for test in tests)


def _update(test: Path) -> Status:
    try:
        old = test.read_bytes().decode()
    except OSError as error:
        raise Error(f"{test}: cannot read: {error.strerror}") from None
    except UnicodeError:
        raise Error(f"{test} is not text in UTF-8") from None
    mark, ending = "\ufeff" * old.startswith("\ufeff"), "\r\n" if "\r\n" in old else "\n"
    lines = old.removeprefix(mark).replace("\r\n", "\n").split("\n")
    with TemporaryDirectory(prefix="nibble-checks-") as folder:
        runs = list(_runs(test, lines, Path(folder)))
    if not runs:
        raise Error(f"{test}: no RUN line gives this file to FileCheck")
    paths = [str(test.resolve()), str(test.resolve().parent), folder]
    blocks = {
        prefix: _UNUSED if printed is None else list(directives(printed, paths))
        for prefix, printed in _assigned(runs, test).items()
    }
    if (new := mark + ending.join(_with_blocks(lines, blocks))) != old:
        write_atomically(test, new.encode())
    output.say(f"{test}: {'unchanged' if new == old else 'updated'}")
    return Status.SUCCESS


def _commands(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Yields each RUN command, with the number of its last line."""
    command = ""
    for number, line in enumerate(lines, 1):
        if found := _RUN.match(line):
            command += found["command"].strip()
            if command.endswith("\\"):
                command = f"{command[:-1]} "
            else:
                yield number, command
                command = ""


def _runs(test: Path, lines: list[str], folder: Path) -> Iterator[_Run]:
    """Runs every RUN command, as one may need another's files. The substitutions are those of `lit.cfg.py`."""
    path, calls = test.resolve(), folder / "calls"
    paths = {"python": sys.executable, "s": path, "S": path.parent, "p": path.parent, "t": folder / "t"}
    words = {name: shlex.quote(str(value)) for name, value in paths.items()} | {"%": "%"}
    tools = [sysconfig.get_path("scripts"), *(f"{sysconfig.get_path('platlib')}/{x}/bin" for x in ("llvm", "mlir"))]
    environment = os.environ | {"PATH": os.pathsep.join([*tools, os.environ.get("PATH", "")]), "CALLS": str(calls)}
    calls.mkdir()
    for number, command in _commands(lines):
        shell = ["bash", "-c", _PRELUDE + re.sub(f"%({'|'.join(words)})", lambda found: words[found[1]], command)]
        ran = subprocess.run(shell, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
        if ran.returncode:
            errors = ran.stderr.decode(errors="replace").strip()
            raise Error(f"{test}:{number}: this RUN line ends with status {ran.returncode}\n{errors}".strip())
        for record in sorted(calls.glob("*.words")):
            options, others = _filecheck_options(record.read_text().split("\0")[:-1])
            if str(path) in others:
                printed = folder / options.input_file if options.input_file else record.with_suffix("")
                yield _Run(
                    tuple(",".join(options.prefixes or ["CHECK"]).split(",")), printed.read_text(errors="replace")
                )
            record.unlink()


def _filecheck_options(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--check-prefix", "--check-prefixes", dest="prefixes", action="append")
    parser.add_argument("--input-file")
    return parser.parse_known_args([re.sub(r"^-(?=\w)", "--", word) for word in words])


def _assigned(runs: list[_Run], test: Path) -> dict[str, str | None]:
    """The output that each prefix is to match, if any. Runs that print the same share a prefix where they can."""
    users = {prefix: [run for run in runs if prefix in run.prefixes] for run in runs for prefix in run.prefixes}
    assigned: dict[str, str | None] = dict.fromkeys(users)
    left = set(runs)
    for prefix in sorted(users, key=lambda prefix: -len(users[prefix])):
        if left.issuperset(users[prefix]) and len({run.output for run in users[prefix]}) == 1:
            assigned[prefix] = users[prefix][0].output
            left.difference_update(users[prefix])
    if clashing := [run for run in runs if run in left]:
        prefixes = ", ".join(clashing[0].prefixes)
        raise Error(f"{test}: RUN lines that print different things share {prefixes}; give each a prefix of its own")
    return assigned


def _with_blocks(lines: list[str], blocks: dict[str, list[tuple[str, str]]]) -> Iterator[str]:
    """Inserts each block of directives in place of its prefix's first one, or else after the RUN lines."""
    directive = re.compile(rf"(?:^|//|#|;)\s*({'|'.join(map(re.escape, blocks))}){_SUFFIX}:")
    found = [directive.search(line) for line in lines]
    first_lines = {match[1]: number for number, match in reversed(list(enumerate(found))) if match}
    last, leader = [(number, run["leader"]) for number, line in enumerate(lines) if (run := _RUN.match(line))][-1]

    def block(prefix: str) -> Iterator[str]:
        for suffix, pattern in blocks[prefix]:
            yield f"{leader}{f'{prefix}{suffix}:':{len(prefix) + len('-NEXT:')}} {pattern}".rstrip()

    for number, (line, match) in enumerate(zip(lines, found, strict=True)):
        if not match:
            yield line
        elif before := line[: match.start()].rstrip():
            yield before
        if match and first_lines[match[1]] == number:
            yield from block(match[1])
        if number == last:
            for prefix in [prefix for prefix in blocks if prefix not in first_lines]:
                yield from ("", *block(prefix))


if __name__ == "__main__":
    sys.exit(main())
