"""Tells whether a weight still holds what a program was compiled with.

A tensor's version counter will not do: it misses a write through `.data`, and inference tensors have none. So the
contents are summed, and their storage is then marked copy-on-write. PyTorch takes that mark off before any write, at no
cost, as there is no other owner to copy for. While it is on, the sum need not be taken again.
"""

from contextlib import suppress
from hashlib import sha256
from threading import Lock
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

COLUMNS = 4093
"""The number of columns in which words are summed. It is prime, so that moving rows or columns shows in the sums."""

Fingerprint = tuple[bytes, int]

_digests: WeakKeyDictionary[UntypedStorage, bytes] = WeakKeyDictionary()
_lock = Lock()


def fingerprint(weight: Tensor) -> Fingerprint:
    storage = weight.untyped_storage()
    with _lock:
        if not (torch._C._is_cow_tensor(weight) and (digest := _digests.get(storage))):
            data = torch.empty(0, dtype=torch.uint8, device=weight.device).set_(storage)
            digest = _digests[storage] = _digest(data)
            if storage.resizable():  # Otherwise NumPy or a file shares the memory, and may write to it unseen.
                with suppress(RuntimeError):
                    torch._lazy_clone(data)
    return digest, int(weight.storage_offset())


def _digest(data: Tensor) -> bytes:
    if whole := len(data) - len(data) % (8 * COLUMNS):
        sums = data[:whole].view(torch.int64).view(-1, COLUMNS).sum(0)
        data = torch.cat([sums.view(torch.uint8), data[whole:]])
    return sha256(data.to("cpu", copy=True).numpy().data).digest()
