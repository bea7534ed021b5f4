"""Addresses of rows, and loads and stores of a slice of their columns.

A head is held as two slices whose widths are powers of two, so that 80 costs 64 + 16, not 128.
"""

import triton
import triton.language as tl

from tuner.kernels.runtime.device import INTERPRETED, narrow


@triton.jit
def row_offsets(rows, q_start, kv_head, token_stride, head_stride, GROUP: tl.constexpr):
    """For packed rows, in a tensor of [tokens, heads, ...]."""
    tokens, heads = q_start + rows // GROUP, kv_head * GROUP + rows % GROUP
    return tokens.to(tl.int64) * token_stride + heads.to(tl.int64) * head_stride


@triton.jit
def descale(scales, seq, kv_head, seq_stride, head_stride):
    if scales is None:
        return 1.0
    else:
        return tl.load(scales + seq * seq_stride + kv_head * head_stride)


@triton.jit
def in_bounds(keys, low, end, left):
    """Whether to read each key. Other slots may hold NaN, or lie in pages that were freed."""
    return keys < end if left is None else (keys >= low) & (keys < end)


@triton.jit
def load_pages(table, table_stride, first, offs_n, end, C: tl.constexpr):
    """The page of each key in a block. `first` is a multiple of KEY_ALIGNMENT."""
    PAGE: tl.constexpr = C.PAGE
    if C.SCALAR_PAGES:
        # The compiler folds these selects, and then shares a page's address among its keys.
        pages = offs_n * 0
        for i in tl.static_range(C.SCALAR_PAGES):
            entry = table + (first // PAGE + i) * table_stride
            page = tl.load(entry, first + i * PAGE < end, 0).to(tl.int32)
            pages = tl.where(offs_n // PAGE == i, page, pages)
        return pages
    else:
        if C.BLOCK_N % PAGE == 0:
            entries = table + first // PAGE * table_stride + offs_n // PAGE * table_stride
        else:
            entries = table + ((first + offs_n).to(tl.uint32) // PAGE).to(tl.int32) * table_stride
        return tl.load(entries, offs_n < end - first, 0).to(tl.int32)


@triton.jit
def key_offsets(
    pages, first, offs_n, PAGE_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, PAGE: tl.constexpr,
    UNIT: tl.constexpr = 0,
):  # fmt: skip
    """A UNIT divides both strides, and no key lies 2^32 of them into the cache."""
    if PAGE == 0:  # packed keys
        return tl.cast(first, tl.int64) * SLOT_STRIDE + offs_n.to(tl.int64) * SLOT_STRIDE
    else:
        WHOLE_PAGES: tl.constexpr = offs_n.shape[0] % PAGE == 0
        slots = offs_n % PAGE if WHOLE_PAGES else (first + offs_n).to(tl.uint32) % PAGE
        if UNIT:
            # An address is then one widening multiply-add, with no 64-bit additions.
            units = pages.to(tl.uint32) * (PAGE_STRIDE // UNIT)
            units += slots.to(tl.uint32) * (SLOT_STRIDE // UNIT)
            return units.to(tl.int64) * UNIT
        else:
            return pages.to(tl.int64) * PAGE_STRIDE + slots.to(tl.int64) * SLOT_STRIDE


@triton.jit
def slice_pointers(base, offsets, valid, columns, stride, END: tl.constexpr, DIM: tl.constexpr):
    """Pointers and mask for `columns`, which stop at END, of rows that have DIM."""
    pointers = base + columns[None, :].to(tl.int64) * stride + offsets[:, None]
    return pointers, valid[:, None] if END <= DIM else valid[:, None] & (columns[None, :] < DIM)


@triton.jit
def load_slice(
    base, offsets, valid, stride, dtype: tl.constexpr,
    START: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    columns = START + tl.arange(0, WIDTH)
    return load_columns(base, offsets, valid, stride, dtype, columns, START + WIDTH, DIM)


@triton.jit
def load_columns(
    base, offsets, valid, stride, dtype: tl.constexpr, columns, END: tl.constexpr, DIM: tl.constexpr
):
    pointers, mask = slice_pointers(base, offsets, valid, columns, stride, END, DIM)
    values = tl.load(pointers, mask, 0.0)
    if INTERPRETED and values.dtype != dtype:  # which converts fp8 to bf16 wrongly
        return narrow(values.to(tl.float16).to(tl.float32), dtype)
    else:
        return values.to(dtype)


@triton.jit
def store_slice(base, offsets, valid, stride, values, START: tl.constexpr, DIM: tl.constexpr):
    WIDTH: tl.constexpr = values.shape[1]
    columns = START + tl.arange(0, WIDTH)
    pointers, mask = slice_pointers(base, offsets, valid, columns, stride, START + WIDTH, DIM)
    tl.store(pointers, narrow(values, base.dtype.element_ty), mask)
