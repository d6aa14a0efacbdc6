"""Tensors beside memory that cannot be touched, so that a stray access kills the process."""

import ctypes
import mmap

import torch

_GUARD = 1 << 24
_NO_ACCESS = 0


def guarded(tensor, at_the_end):
    """A copy that ends where a guard starts, or else starts where one ends."""
    if tensor.device.type != "cpu" or not tensor.numel():  # The simulator checks every access.
        return tensor
    room = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, room + 2 * _GUARD)
    start = _GUARD + (room - tensor.nbytes) * at_the_end
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=start)
    for offset in (0, _GUARD + room):
        address = ctypes.c_void_p(copy.data_ptr() - start + offset)
        assert not ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(_GUARD), _NO_ACCESS)
    return copy.view(tensor.shape).copy_(tensor.detach())
