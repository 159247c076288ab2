"""Exchanges arrays between NumPy and the bridge library that is its argument."""

import ctypes
import sys
import weakref
from typing import TYPE_CHECKING, cast

import numpy as np

if TYPE_CHECKING:
    from typing_extensions import CapsuleType

bridge, python = ctypes.CDLL(sys.argv[1]), ctypes.pythonapi
bridge.give.restype, bridge.drop.restype = ctypes.c_void_p, ctypes.c_int64
bridge.ones.restype = ctypes.c_void_p
python.PyCapsule_New.restype, python.PyCapsule_GetPointer.restype = ctypes.py_object, ctypes.c_void_p
NAMES, USED = (b"dltensor", b"dltensor_versioned"), (b"used_dltensor", b"used_dltensor_versioned")


def send(array: np.ndarray, versioned: bool) -> None:
    capsule = ctypes.py_object(array.__dlpack__(max_version=(1, 0) if versioned else None))
    pointer = python.PyCapsule_GetPointer(capsule, NAMES[versioned])
    python.PyCapsule_SetName(capsule, USED[versioned])
    bridge.take(ctypes.c_void_p(pointer), versioned)


class Held:
    """What the bridge holds, as a producer."""

    def __init__(self, versioned: bool) -> None:
        self.versioned = versioned

    def __dlpack__(self, **_: object) -> "CapsuleType":
        pointer = ctypes.c_void_p(bridge.give(self.versioned))
        return cast("CapsuleType", python.PyCapsule_New(pointer, NAMES[self.versioned], None))


def receive(versioned: bool) -> np.ndarray:
    return np.from_dlpack(Held(versioned))


def aligned_matrix() -> tuple[np.ndarray, "weakref.ref[np.ndarray]"]:
    """Returns one that can come back without a copy, and a reference to the owner of its memory."""
    block = np.zeros(20, dtype=np.float32)
    start = -block.ctypes.data % 64 // 4
    return block[start : start + 4].reshape(2, 2), weakref.ref(block)


def check_sharing(versioned: bool) -> None:
    theirs, alive = aligned_matrix()
    theirs[:] = [[1, 2], [3, 0]]
    send(theirs, versioned)
    assert np.shares_memory(receive(versioned), theirs)
    theirs[1, 1] = 4  # which lockstep sees only if it has no copy
    del theirs
    assert alive() is not None
    bridge.square()
    assert alive() is None

    ours = receive(versioned)
    assert np.shares_memory(receive(versioned), ours) and not ours.flags.writeable
    assert bridge.drop() > 0 and ours.tolist() == [[7, 10], [15, 22]]
    del ours
    assert bridge.drop() == 0


def check_layouts(versioned: bool) -> None:
    for dtype in "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8":
        block = np.arange(24).reshape(4, 3, 2).astype(dtype)
        for array in block, block.T, block[::-2, 1:], block[:, :0], block[1, 1, 1, ...], block[1:2, :, None]:
            send(array, versioned)
            back = receive(versioned)
            np.testing.assert_array_equal(back, array, strict=True)
            assert back.size == 0 or back.ctypes.data % 64 == 0


class Ones:
    """A producer whose tensor is made within the call from C."""

    def __dlpack__(self, **_: object) -> "CapsuleType":
        return cast("CapsuleType", python.PyCapsule_New(ctypes.c_void_p(bridge.ones(2, 3)), NAMES[False], None))


assert np.from_dlpack(Ones()).tolist() == [[1, 1, 1], [1, 1, 1]]
for either in True, False:
    check_layouts(either)
    check_sharing(either)
