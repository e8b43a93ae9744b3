"""Seeded calls of attention over every layout, and their comparison with the reference."""

import random
from dataclasses import replace
from typing import NamedTuple

import torch

from kvcompat.kernels import reference
from kvcompat.storage.batch import Batch
from kvcompat.storage.codec import BITS, Packed, Plain, QuantConfig
from kvcompat.storage.span import SegmentedKV, Span

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


class Call(NamedTuple):
    query: torch.Tensor
    kv: SegmentedKV
    batch: Batch
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None


def plain_call(tokens, past, starts=(0,), spans=(), heads=(4, 2), width=16, dtype=torch.float32, **options):
    """`spans` are the lengths of one-row spans, which come before the `past` tokens of the tail."""
    rows, made, column = len(starts), [], 0
    for length in spans:
        made.append(Span.of(*torch.randn(2, 1, heads[1], length, width, dtype=dtype), column))
        column += length
    keys, values = torch.randn(2, rows, heads[1], past + tokens + 3, width, dtype=dtype)[:, :, :, :-3]
    query = torch.randn(rows, tokens, heads[0], width, dtype=dtype).transpose(1, 2)
    batch = Batch(tuple(starts), column + past + tokens, query.device)
    return Call(query, SegmentedKV(tuple(made), keys, values), batch, width**-0.5, **options)


def packed(call, bits):
    (span,) = call.kv.spans
    slots = Packed.of(*span.slots.read(), list(span.lengths), QuantConfig(bits, bits, 32))
    return call._replace(kv=call.kv._replace(spans=(replace(span, slots=slots),)))


def random_call(seed, device="cpu", dtype=torch.float32, tokens=(1, 1, 1, 2, 5, 19), longest=90):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def numbers(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def sometimes(share):
        return draw.random() < share

    rows, kv_heads, group = draw.choice((1, 2, 4, 6)), draw.choice((1, 2, 3)), draw.choice((1, 2, 3))
    width, tokens = draw.choice((6, 8, 20, 32, 64, 80, 96)), draw.choice(tokens)
    widths = width, draw.choice((8, 24, 128)) if sometimes(0.2) else width
    count = draw.choice((0, 0, 1, 1, 2, 4))
    shifted = count > 0 and sometimes(0.25)

    def span(start, stop):
        owners = draw.choice([each for each in range(1, rows + 1) if rows % each == 0])
        layout, size, columns = draw.choice(("view", "whole", "even", "ragged")), stop - start, None
        if layout == "view":
            return Span.of(*(numbers(owners, kv_heads, size + 5, each)[:, :, 2:-3] for each in widths), start)
        lengths = [size if layout == "whole" else draw.randint(0, size)] * (owners * kv_heads)
        if layout == "ragged":
            lengths = [draw.choice((0, size, draw.randint(0, size), draw.randint(0, size))) for _ in lengths]
        if layout != "whole":
            kept = [column for length in lengths for column in sorted(draw.sample(range(start, stop), length))]
            columns = torch.tensor(kept, dtype=draw.choice((torch.int32, torch.int64)), device=device)
        slots = Plain(*(numbers(sum(lengths), each) for each in widths))
        if sum(lengths) and sometimes(0.5):
            config = QuantConfig(
                draw.choice(BITS), draw.choice(BITS), draw.choice((5, 16, 32, 64)), draw.choice((0, 2))
            )
            slots = Packed.of(slots.keys, slots.values, lengths, config)
            for side in ("key", "value"):
                names = (f"{side}_zero", f"{side}_scale") if sometimes(0.3) else ()
                slots = replace(slots, **{name: getattr(slots, name).float() for name in names})
        made = Span.of_runs(slots, lengths, kv_heads, start, stop, columns)
        return made.narrow(start + size // 3, stop) if layout == "whole" and sometimes(0.3) else made

    spans, column = [], draw.randint(1, 20) if sometimes(0.2) else 0
    for _ in range(count):
        spans.append(span(column, column + draw.randint(1, longest)))
        column = spans[-1].stop
    slots = tokens + (0 if sometimes(0.25) else draw.randint(1, longest))
    length, shift = column + slots, None
    starts = tuple(draw.choice((0, draw.randrange(length))) for _ in range(rows)) if sometimes(0.5) else (0,) * rows
    if shifted:
        starts = shift = tuple(draw.randrange(slots) for _ in range(rows))
    batch = Batch(starts, length, torch.device(device), fast=True)
    if sometimes(0.15):
        batch.non_pad_mask = batch.padding_mask() & (torch.rand(rows, length, generator=generator) > 0.2).to(device)
    keys, values = (numbers(rows, kv_heads, slots + 4, each)[:, :, 1:-3] for each in widths)
    if sometimes(0.2):
        keys, values = keys.transpose(1, 2).contiguous().transpose(1, 2), values[:1].expand_as(values)
    elif sometimes(0.1):
        keys = keys.mT.contiguous().mT
    return Call(
        numbers(rows, tokens, kv_heads * group, width).transpose(1, 2),
        SegmentedKV(tuple(spans), keys, values, shift),
        batch,
        width**-0.5,
        window=draw.randint(1, length + 2) if sometimes(0.3) else None,
        softcap=2.0 if sometimes(0.15) else None,
        sinks=numbers(kv_heads * group) if sometimes(0.15) else None,
    )


def meaningful(call):
    """(rows, tokens): the queries whose output is defined."""
    length, tokens = call.batch.length, call.query.shape[2]
    real = call.batch.padding_mask()[:, -tokens:]
    if call.kv.shift is None:
        return real
    covered = torch.tensor(call.kv.shift)[:, None] + call.kv.spans[-1].stop
    return real & (torch.arange(length - tokens, length) >= covered).to(real.device)


def check(attend, call):
    """Twice, because the second call follows the plans that the first one left."""
    expected, chosen, tolerance = reference.attend(*call), meaningful(call), TOLERANCE[call.query.dtype]
    for _ in range(2):
        output = attend(*call)
        assert output.shape == expected.shape and output.is_contiguous() and output.isfinite().all()
        torch.testing.assert_close(output[chosen], expected[chosen], atol=tolerance, rtol=tolerance)
