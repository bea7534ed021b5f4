"""The emulator's checks, each on a few lines of assembly with and without a planted fault."""

import numpy as np
import pytest
import torch
from support.amdgcn.decode import decode
from support.amdgcn.execute import Dispatch, Program
from support.amdgcn.faults import BadOperand, Hang, MissingWait, OutOfBounds, UnknownInstruction
from support.amdgcn.formats import fp8_of, to_bf16
from support.amdgcn.memory import Allocation
from support.amdgcn.waves import POISON

# The body finds the address of `data` in s[4:5], its workgroup in s2, its thread in v0 and that
# thread's offset in `data` in v1.
KERNEL = """
    .amdgcn_target "amdgcn-amd-amdhsa--{arch}"
    s_load_dwordx2 s[4:5], s[0:1], 0x0
    v_lshlrev_b32_e32 v1, 2, v0
    s_waitcnt lgkmcnt(0)
    {body}
    s_endpgm
.Lfunc_end0:
    .amdhsa_kernel planted
    .amdhsa_group_segment_fixed_size 0
    .amdhsa_private_segment_fixed_size 8
    .amdhsa_kernarg_size 8
    .amdhsa_user_sgpr_count 2
    .amdhsa_user_sgpr_kernarg_segment_ptr 1
    .amdhsa_system_sgpr_workgroup_id_x 1
    .amdhsa_wavefront_size32 {is_wave32:d}
    - .offset: 0
      .size: 8
      .value_kind: global_buffer
    .vgpr_spill_count: 0
"""
LOAD, STORE = "global_load_dword v2, v1, s[4:5]", "global_store_dword v1, v2, s[4:5]"
RESOURCE = "s_mov_b32 s6, 0x7ffffffe", "s_mov_b32 s7, 0x27000"  # completes s[4:7], as Triton does


def run(*lines, arch="gfx942", threads=64, workgroups=1, **options):
    """`data` afterwards. It starts as each thread's number, and LDS is as large."""
    text = KERNEL.format(arch=arch, body="\n".join(lines), is_wave32=arch.startswith("gfx1"))
    data = np.arange(threads, dtype=np.uint32)
    allocation = Allocation("data", data)
    address = allocation.start.to_bytes(8, "little")
    dispatch = Dispatch((workgroups, 1, 1), threads, data.nbytes, [address], [allocation])
    Program(decode(text)).run(dispatch, **options)
    return data.tolist()


@pytest.mark.parametrize(
    ("access", "message"),
    [
        (LOAD, "load of 4 bytes at offset 256 of data, which has 256"),
        (STORE, "store of 4 bytes at offset 256 of data"),
        ("global_atomic_add v1, v0, s[4:5]", "offset 256 of data"),
        ("buffer_load_dword v2, v1, s[4:7], 0 offen", "offset 256 of data"),
        ("buffer_store_dword v2, v1, s[4:7], 0 offen", "offset 256 of data"),
        ("s_load_dword s8, s[4:5], 0xfc", "offset 256 of data"),
        ("ds_read_b32 v2, v1", "offset 256 of LDS, which has 256"),
        ("ds_write_b32 v1, v0", "offset 256 of LDS"),
        ("scratch_store_dwordx2 off, v[0:1], off", "offset 4 of scratch, which has 8"),
    ],
)
def test_an_access_past_the_end_of_its_allocation_fails(access, message):
    run(*RESOURCE, access, workgroups=2)
    with pytest.raises(OutOfBounds, match=f"{message}.* in planted"):
        run(*RESOURCE, f"{access} offset:4", workgroups=2)


def test_so_does_one_before_the_start_or_one_that_straddles_the_end():
    with pytest.raises(OutOfBounds, match="offset -4 of data"):
        run(f"{LOAD} offset:-4")
    with pytest.raises(OutOfBounds, match="8 bytes at offset 252 of data"):
        run("global_load_dwordx2 v[2:3], v1, s[4:5]")


def test_inactive_lanes_and_those_past_a_buffers_records_access_nothing():
    shifted = [*range(1, 64), 63]
    last_off = "v_cmp_gt_u32_e32 vcc, 63, v0", "s_and_saveexec_b64 s[8:9], vcc"
    assert run(*last_off, f"{LOAD} offset:4", "s_waitcnt vmcnt(0)", STORE) == shifted
    load = "buffer_load_dword v2, v1, s[4:7], 0 offen offset:4"
    bounded = run(*RESOURCE, "s_movk_i32 s6, 0x100", load, "s_waitcnt vmcnt(0)", STORE)
    assert bounded == [*shifted[:-1], 0]


@pytest.mark.parametrize(
    "read",
    [
        "v_mov_b32_e32 v2, v9",
        "v_mov_b32_e32 v2, s9",
        "v_accvgpr_read_b32 v2, a0",
        "ds_read_b32 v2, v1",
        "scratch_load_dword v2, off, off",
    ],
)
def test_what_was_never_written_is_poison(read):
    assert run(read, "s_waitcnt vmcnt(0) lgkmcnt(0)", STORE) == [POISON] * 64


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
)
def test_poison_is_nan(dtype):
    assert torch.tensor([POISON], dtype=torch.int32).view(dtype).float().isnan().all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("v_cubeid_f32 v2, v0, v0, v0", "^v_cubeid_f32"),
        ("v_dual_mov_b32 v2, v0 :: v_dual_mul_dx9_zero_f32 v3, v0, v0", "^v_mul_dx9_zero_f32"),
        ("v_add_f32_e64 v2, v0, v0 mul:2", "^v_add_f32 with mul"),
        ("buffer_load_dword v2, v1, s[4:7], 0 idxen", "with idxen"),
        ("s_mov_b32 s8, src_shared_base", "the operand src_shared_base"),
    ],
)
def test_what_is_unknown_fails_by_name_even_in_dead_code(line, message):
    with pytest.raises(UnknownInstruction, match=message):
        run("s_endpgm", line)


SECOND_LOAD, USE = "global_load_dword v3, v1, s[4:5]", "v_add_u32_e32 v4, v2, v0"
LDS_LOAD, SCALAR_LOAD = "ds_read_b32 v2, v1", "s_load_dword s8, s[4:5], 0x0"
LOAD_TO_LDS = *RESOURCE, "s_mov_b32 m0, 0", "buffer_load_dword v1, s[4:7], 0 offen lds"
OTHER_STORE, ATOMIC = "global_store_dword v1, v0, s[4:5]", "global_atomic_add v1, v0, s[4:5]"
WAITS = {  # the chip, what is issued, a wait that suffices, one that does not, and what follows
    "load": ("gfx942", [LOAD], "s_waitcnt vmcnt(0)", "s_waitcnt lgkmcnt(0)", USE),
    "in order": ("gfx942", [LOAD, SECOND_LOAD], "s_waitcnt vmcnt(1)", "s_waitcnt vmcnt(2)", USE),
    "overwritten": ("gfx942", [LOAD], "s_waitcnt vmcnt(0)", "", "v_mov_b32_e32 v2, 0"),
    "CDNA counts stores": ("gfx942", [LOAD, OTHER_STORE], "s_waitcnt vmcnt(1)", "", USE),
    "RDNA does not": (
        "gfx1100", [LOAD, OTHER_STORE], "s_waitcnt vmcnt(0)", "s_waitcnt vmcnt(1)", USE,
    ),
    "dual issue": (
        "gfx1100", [LOAD], "s_waitcnt vmcnt(0)", "",
        "v_dual_mov_b32 v4, v0 :: v_dual_mov_b32 v5, v2",
    ),
    "LDS": ("gfx942", [LDS_LOAD], "s_waitcnt lgkmcnt(0)", "s_waitcnt vmcnt(0)", USE),
    "scalar loads pass each other": (
        "gfx942", [SCALAR_LOAD, "s_load_dword s9, s[4:5], 0x4"],
        "s_waitcnt lgkmcnt(0)", "s_waitcnt lgkmcnt(1)", "s_mov_b32 s10, s8",
    ),
    "RDNA 4 load": (
        "gfx1201", [LOAD, SECOND_LOAD], "s_wait_loadcnt_dscnt 0x102", "s_wait_loadcnt_dscnt 0x201",
        USE,
    ),
    "RDNA 4 LDS": ("gfx1201", [LDS_LOAD], "s_wait_dscnt 0x0", "s_wait_kmcnt 0x0", USE),
    "load into LDS": (
        "gfx950", [*LOAD_TO_LDS, SECOND_LOAD], "s_waitcnt vmcnt(1)", "s_waitcnt vmcnt(2)", LDS_LOAD,
    ),
    "release": ("gfx942", ["buffer_wbl2 sc1"], "s_waitcnt vmcnt(0)", "", ATOMIC),
}  # fmt: skip


@pytest.mark.parametrize(("arch", "issued", "enough", "short", "use"), WAITS.values(), ids=WAITS)
def test_a_use_before_the_wait_fails(arch, issued, enough, short, use):
    run(*issued, enough, use, arch=arch)
    with pytest.raises(MissingWait, match="before the s_waitcnt") as fault:
        run(*issued, short, use, arch=arch)
    assert use in str(fault.value)


def test_a_barrier_does_not_wait_for_a_store_to_lds():
    store, wait = ("v_xor_b32_e32 v3, 0x100, v1", "ds_write_b32 v1, v0"), "s_waitcnt lgkmcnt(0)"
    run(*store, wait, "s_barrier", "ds_read_b32 v2, v3", threads=128)
    run(*store, "s_barrier", "ds_read_b32 v2, v1", threads=128)  # a wave's own stay in order
    with pytest.raises(MissingWait, match="a store of another wave"):
        run(*store, "s_barrier", "ds_read_b32 v2, v3", threads=128)


def test_a_wait_counts_only_for_the_waves_that_ran_it():
    second_wave_skips = "v_cmp_le_u32_e32 vcc, 64, v0", "s_cbranch_vccnz .Lused"
    lines = LOAD, *second_wave_skips, "s_waitcnt vmcnt(0)", ".Lused:", USE
    run(*lines, threads=64)
    with pytest.raises(MissingWait, match="v2 is used"):
        run(*lines, threads=128)


def test_waves_loop_as_often_as_each_must():
    lines = (
        "v_readfirstlane_b32 s8, v0", "v_mov_b32_e32 v2, 0",
        ".Lloop:", "v_add_u32_e32 v2, 1, v2", "s_sub_u32 s8, s8, 64", "s_cbranch_scc0 .Lloop",
        STORE,
    )  # fmt: skip
    assert run(*lines, threads=256) == [1 + thread // 64 for thread in range(256)]


def test_a_seeded_order_of_waves_exposes_a_missing_barrier():
    write = "ds_write_b32 v1, v0", "s_waitcnt lgkmcnt(0)"
    read = "v_xor_b32_e32 v3, 0x100, v1", "ds_read_b32 v2, v3", "s_waitcnt lgkmcnt(0)", STORE
    traded = [thread ^ 64 for thread in range(128)]
    assert run(*write, *read, threads=128) == traded  # in step, the race goes unseen
    early_halves = set()
    for seed in range(8):
        assert run(*write, "s_barrier", *read, threads=128, seed=seed) == traded
        early_halves.add(run(*write, *read, threads=128, seed=seed).index(POISON))
    assert early_halves == {0, 64}


def test_a_seed_fixes_the_order_of_workgroups():
    record_arrival = (
        "s_mov_b64 exec, 1", "v_mov_b32_e32 v3, 1", "global_atomic_add v3, v1, v3, s[4:5] sc0",
        "s_waitcnt vmcnt(0)", "v_lshl_add_u32 v1, v3, 2, 4", "v_mov_b32_e32 v2, s2", STORE,
    )  # fmt: skip
    plain, first, again, other = (
        run(*record_arrival, workgroups=9, seed=seed)[1:10] for seed in (None, 1, 1, 2)
    )
    assert plain == sorted(first) == sorted(other) == list(range(9))
    assert plain != first == again != other


def test_a_kernel_that_does_not_end_fails():
    with pytest.raises(Hang, match="s_branch"):
        run(".Lspin:", "s_branch .Lspin", max_steps=100)


def test_rdna3_wants_a_matrix_operand_in_both_halves_of_the_wave():
    multiply = "v_wmma_f32_16x16x16_f16 v[16:23], v[0:7], v[8:15], 0"
    run("v_and_b32_e32 v0, 15, v0", "v_mov_b32_e32 v1, 0", multiply, arch="gfx1100")
    with pytest.raises(BadOperand, match="halves"):
        run(multiply, arch="gfx1100")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("v_perm_b32 v2, 0x11223344, 0x8566f788, 0x0d0c0904", 0xFF00FF44),
        ("v_bfe_i32 v2, 0xa50, 8, 4", 0xFFFFFFFA),
        ("v_alignbit_b32 v2, 1, 0x80000000, 31", 3),
        ("v_mul_i32_i24_e32 v2, 0x01ffffff, 5", 0xFFFFFFFB),
        ("v_sub_u32_e64 v2, 1, 2 clamp", 0),
        ("v_bitop3_b32 v2, 0xf0, 0xcc, 0xaa bitop3:0x78", 0x78),
        ("v_cvt_i32_f32_e32 v2, 0x7f000000", 0x7FFFFFFF),
        ("v_cvt_u32_f32_e32 v2, -4.0", 0),
        ("v_max_f32_e64 v2, v9, -|2.0|", 0xC0000000),
        ("v_pk_add_f16 v2, 0x3c004000, 0x42003c00 op_sel:[1,0] neg_hi:[0,1]", 0xC0004000),
        ("v_fma_mix_f32 v2, 0x40000000, 4.0, 1.0 op_sel:[1,0,0] op_sel_hi:[1,0,0]", 0x41100000),
        ("v_cvt_scalef32_pk_bf16_fp4 v2, 0x00f10000, 0x40400000 op_sel:[0,1,0]", 0xC1403F80),
        ("v_cvt_scalef32_pk_f16_fp4 v2, 0x00008500, 0.5 op_sel:[1,0,0]", 0x80003E00),
        ("v_add_u16_e32 v2, 0xffff, 2", 1),
        ("v_mov_b32_sdwa v2, sext(v9) dst_sel:WORD_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_0",
         0xFFFF7FFF),
        ("v_add_co_u32_e32 v3, vcc, -1, 1\nv_addc_co_u32_e32 v2, vcc, 5, 0, vcc", 6),
        ("v_mad_u64_u32 v[1:2], vcc, -1, -1, 0\nv_lshlrev_b32_e32 v1, 2, v0", 0xFFFFFFFE),
        ("s_add_i32 s8, 0x7fffffff, 1\ns_cselect_b32 s8, 3, 4\nv_mov_b32_e32 v2, s8", 3),
        ("s_movk_i32 s8, 0xfff0\ns_addk_i32 s8, 0x8\nv_mov_b32_e32 v2, s8", 0xFFFFFFF8),
        ("s_bfe_i32 s8, 0xf00, 0x40008\nv_mov_b32_e32 v2, s8", 0xFFFFFFFF),
        ("s_ff1_i32_b32 s8, 0\ns_ff1_i32_b32 s9, 40\nv_add_u32_e64 v2, s8, s9", 2),
        ("v_writelane_b32 v3, 7, 33\nv_readlane_b32 s8, v3, 33\nv_mov_b32_e32 v2, s8", 7),
    ],
)  # fmt: skip
def test_instructions_at_their_edges(lines, expected):
    assert run(lines, STORE) == [expected] * 64


@pytest.mark.parametrize(
    ("arch", "dtype"), [("gfx942", torch.float8_e4m3fnuz), ("gfx950", torch.float8_e4m3fn)]
)
def test_fp8_converts_as_torch_does(arch, dtype):
    fp8, codes, largest = fp8_of(arch), np.arange(256, dtype=np.uint8), torch.finfo(dtype).max
    np.testing.assert_array_equal(fp8.decode(codes), torch.tensor(codes).view(dtype).float())
    halves = torch.arange(2**16).to(torch.int16).view(torch.float16).float()  # with every tie
    halves = halves[halves.isfinite()]
    expected = halves.clamp(-largest, largest).to(dtype).view(torch.uint8)
    np.testing.assert_array_equal(fp8.encode(halves.numpy(), saturates=True), expected)
    assert np.isnan(fp8.decode(fp8.encode(np.float32([1e3, np.nan]), saturates=False))).all()


def test_bf16_rounds_as_torch_does():
    values = torch.cat([torch.randn(1000), 1 + torch.arange(8) / 256])
    np.testing.assert_array_equal(to_bf16(values.numpy()), values.bfloat16().view(torch.uint16))
