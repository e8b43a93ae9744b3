"""The kernel's arguments, as they lie in memory: one `CALL`, and then a `SEGMENT` for the tail and for each span.

Each record starts with its addresses, which are read from the tensors at every call. The rest is planned once.
"""

import struct
from typing import NamedTuple

import numpy as np

from kvcompat.kernels.layout import SPAN_TENSORS


class Record(NamedTuple):
    changing: tuple[str, ...]
    planned: tuple[str, ...]
    floats: tuple[str, ...] = ()

    @property
    def dtype(self) -> np.dtype[np.void]:
        return np.dtype([(name, "f8" if name in self.floats else "i8") for name in self.changing + self.planned])

    def pack(self, **fields: float) -> bytes:
        """The planned part. A field that is left out is zero."""
        codes = "".join(["d" if name in self.floats else "q" for name in self.planned])
        return struct.pack(codes, *[fields.get(name, 0) for name in self.planned])


CALL = Record(
    ("query", "output", "sinks", "non_pad_mask", "threads", "spans"),
    (
        *("rows", "kv_heads", "group", "tokens", "key_width", "value_width", "length", "window", "scale", "softcap"),
        *("kind", "query_row", "query_head", "query_token", "sinks_kind"),
        "row_table",  # the address of three int64 for each row: its start, its shift, and its first column in the tail
        "parallel",  # the address of `GOMP_parallel`
        "work",  # and of the function that its threads run
    ),
    floats=("scale", "softcap"),
)
SEGMENT = Record(
    SPAN_TENSORS,
    (
        *("owners", "start", "slots"),
        "head_table",  # the address of two int64 for each head: its first slot, and its length. Zero for the tail
        *("key_row", "key_head", "key_slot", "value_row", "value_head", "value_slot"),  # strides, in bytes
        *("key_kind", "value_kind"),  # the dtype of the numbers or, if they are packed, of their scales and zeros
        *("key_bits", "value_bits", "key_groups", "value_groups"),
    ),
)
