"""`nibble cache`."""

from argparse import Namespace

from nibble.compilation import cache
from nibble_tools import output
from nibble_tools.commands import AddCommand
from nibble_tools.failures import Status


def register(add_command: AddCommand) -> None:
    parser = add_command("cache", "show the kernel cache's folder and size, or clear it")
    parser.add_argument("action", nargs="?", choices=["show", "clear"], help="default: show")
    parser.set_defaults(command=manage)


def manage(arguments: Namespace) -> Status:
    if arguments.action == "clear":
        cache.clear()
    entries = cache.entries()
    output.table(
        [
            ("folder", str(cache.folder())),
            ("entries", str(len(entries))),
            ("size", _mebibytes(sum(entry.size for entry in entries))),
            ("limit", _mebibytes(cache.size_limit())),
        ]
    )
    return Status.SUCCESS


def _mebibytes(size: int) -> str:
    return f"{size / (1 << 20):.2f} MiB"
