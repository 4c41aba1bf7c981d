# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The Triton kernels of paged attention. `attention.py` plans their work and states its layout.

Scores are in base 2.
"""

import triton
import triton.language as tl

from trunkline_inference.backends.exllamav2.cache_kernels import load_vectors, spread


@triton.jit
def attend(
    queries, keys, values, tasks, table, out, part_outs, part_weights,
    scale, page_stride, head_stride, token_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    BITS: tl.constexpr, SPREAD: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, PART_LINES: tl.constexpr,
    BLOCK_LINES: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """One task for one key-value head. A line is one query head of one row."""
    task, kv_head = tasks + tl.program_id(0) * 7, tl.program_id(1)
    num_rows = tl.load(task)
    if num_rows == 0:
        return
    first_row, first_position, pages = tl.load(task + 1), tl.load(task + 2), table + tl.load(task + 3)
    begin, end, part = tl.load(task + 4), tl.load(task + 5), tl.load(task + 6)
    if WINDOW is not None:
        begin = tl.maximum(begin, tl.maximum(first_position - WINDOW + 1, 0) // BLOCK_KEYS * BLOCK_KEYS)

    line, offset, dim = tl.arange(0, BLOCK_LINES), tl.arange(0, BLOCK_KEYS), tl.arange(0, BLOCK_DIM)[None, :]
    is_line = line < num_rows * GROUP
    inside = is_line[:, None] & (dim < DIM)
    position = (first_position + line // GROUP)[:, None]
    head_at = ((first_row + line // GROUP) * KV_HEADS + kv_head) * GROUP + line % GROUP
    at = head_at[:, None] * DIM + dim
    q = tl.load(queries + at, mask=inside, other=0.0)
    if BITS < 16:
        q = spread(q, SPREAD).to(tl.float16)

    # Finite, so that a line which sees no key of a block subtracts no infinity from another.
    peak = tl.full([BLOCK_LINES], -1e30, tl.float32)
    total = tl.zeros([BLOCK_LINES], tl.float32)
    mixed = tl.zeros([BLOCK_LINES, BLOCK_DIM], tl.float32)
    for start in range(begin, end, BLOCK_KEYS):
        key = start + offset
        head = tl.load(pages + start // PAGE).to(tl.int64) * page_stride + kv_head * head_stride
        token, stored = (start % PAGE + offset)[:, None], (key < end)[:, None]
        k = load_vectors(keys + head, token, token_stride, stored, DIM, PAGE, BITS, BLOCK_DIM)
        scores = tl.dot(q, tl.trans(k))
        if SOFTCAP is not None:
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * 1.4426950409)
        else:
            scores *= scale * 1.4426950409
        seen = key[None, :] <= position
        if WINDOW is not None:
            seen &= key[None, :] > position - WINDOW
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        v = load_vectors(values + head, token, token_stride, stored, DIM, PAGE, BITS, BLOCK_DIM)
        mixed = tl.dot(weights.to(tl.float16), v, mixed * decay[:, None])
        total = total * decay + tl.sum(weights, axis=1)
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    mixed /= total[:, None]
    if BITS < 16:
        mixed = spread(mixed.to(tl.float16), SPREAD)
    if part < 0:
        tl.store(out + at, mixed.to(tl.float16), mask=inside)
    else:
        part_line = (part * KV_HEADS + kv_head) * PART_LINES + line
        tl.store(part_outs + part_line[:, None] * DIM + dim, mixed, mask=inside)
        tl.store(part_weights + part_line, peak + tl.log2(total), mask=is_line)


@triton.jit
def merge(
    merges, part_outs, part_weights, out,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PART_LINES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_PARTS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Averages the parts of some query heads of one row, each by its share of the softmax."""
    entry = merges + tl.program_id(0) * 4
    num_parts = tl.load(entry)
    if num_parts == 0:
        return
    first_part, row, row_in_tile = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    part, dim = tl.arange(0, BLOCK_PARTS)[None, :], tl.arange(0, BLOCK_DIM)[None, :]
    is_head = head < KV_HEADS * GROUP
    is_line = is_head & (part < num_parts)
    line = ((first_part + part) * KV_HEADS + head // GROUP) * PART_LINES + row_in_tile * GROUP + head % GROUP
    logs = tl.load(part_weights + line, mask=is_line, other=-1e30)
    weights = tl.exp2(logs - tl.max(logs, axis=1)[:, None])
    inside = is_line[:, :, None] & (dim < DIM)[:, None, :]
    outs = tl.load(part_outs + line[:, :, None] * DIM + dim[:, None, :], mask=inside, other=0.0)
    mixed = tl.sum(outs * weights[:, :, None], axis=1) / tl.sum(weights, axis=1)[:, None]
    at = (row * KV_HEADS * GROUP + head) * DIM + dim
    tl.store(out + at, mixed.to(tl.float16), mask=is_head & (dim < DIM))
