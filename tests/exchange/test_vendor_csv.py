"""AITER's and TunableOp's CSVs give shapes."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.core.errors import BadInput
from tuner.core.target import CPU
from tuner.exchange.csv_rows import MAX_LINES
from tuner.exchange.files import MAX_NAMED_FAULTS
from tuner.exchange.importing import MAX_SHAPES, keys_to_queue, read_files

GEMM = "cu_num,M,N,K,bias,dtype,us\n80,3,5120,256,False,torch.float16,7.5\n"
MOE = (
    "token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_w,q_type,use_g1u1,us,_tag\n"
    "4,2048,192,128,8,ActivationType.Gelu,torch.bfloat16,torch.bfloat16,QuantType.No,1,9.1,\n"
    "8,4096,384,16,2,ActivationType.Silu,torch.bfloat16,torch.float8_e4m3fnuz,QuantType.per_1x128,1,3,\n"
    "8,4096,384,16,2,ActivationType.Silu,torch.bfloat16,torch.int8,QuantType.per_Token,1,3,\n"
)
TUNABLEOP = (
    "Validator,PT_VERSION,2.9.0\n"
    "GemmTunableOp_Half_TN,tn_4096_72_1024,Gemm_Rocblas_1,0.04\n"
    "GemmAndBiasTunableOp_BFloat16_TN,tn_512_8_64_ld_64_64_512,Default,0.01\n"
    "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_64_2_32_ld_32_32_64_rw_1_bias_None,D,1\n"
    "GemmTunableOp_float_NN,nn_8_8_8,Default,0.01\n"
    "GemmStridedBatchedTunableOp_Half_TN,tn_8_8_8_B_4,Default,0.01\n"
)


@pytest.fixture
def read(write):
    def read_file(content, name="t.csv"):
        (found,) = read_files([write(name, content)])
        return [" ".join(map(str, shape.values())) for _, shape in found.shapes], list(
            found.skipped
        )

    return read_file


def test_aiter_gemms(read):
    assert read(GEMM) == (["3 5120 256 fp16 none"], [])
    assert read("M,N,K\n1,2,3", "a8w8_blockscale_gemm.csv") == (["1 2 3 bf16 fp8_block"], [])
    assert read("B,M,N,K\n4,1,2,3") == ([], ["tuner has no batched GEMM"])


def test_aiter_experts(read):
    shapes, (reason,) = read(MOE)
    assert shapes == ["4 128 192 2048 8 bf16 none gelu", "8 16 384 4096 2 bf16 fp8_block silu"]
    assert "int8" in reason


def test_tunableop_lists_the_rows_of_the_weight_first(read):
    shapes, (layout, batched) = read(TUNABLEOP)
    assert shapes == ["72 4096 1024 fp16 none", "8 512 64 bf16 none", "2 64 32 fp16 fp8_channel"]
    assert "NN" in layout
    assert "batched" in batched
    assert read("GemmTunableOp_Half_TN,tn_4_2_8\n") == (["2 4 8 fp16 none"], [])


@settings(max_examples=120)
@given(
    text=st.sampled_from([GEMM, MOE, TUNABLEOP]),
    separator=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    case=st.sampled_from([str, str.upper, str.lower]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["Größen, from May"], []]]),
    blank=st.sampled_from([None, [], ["", "", ""]]),
    padding=st.sampled_from(["", " "]),
)
def test_files_as_people_save_them_read_like_clean_ones(
    read, text, separator, line_end, encoding, case, quoting, title, blank, padding
):
    saved = io.StringIO()
    writer = csv.writer(saved, delimiter=separator, lineterminator=line_end, quoting=quoting)
    writer.writerows(title)
    for line in text.splitlines():
        writer.writerow(f"{padding}{case(cell)}{padding}" for cell in line.split(","))
        writer.writerows([] if blank is None else [blank])
    assert read(saved.getvalue().encode(encoding)) == read(text)


def test_columns_are_read_by_name_and_numbers_as_spreadsheets_format_them(read):
    assert read("dtype;K;N;M\nhalf;256,0;5.120;3\n") == read(GEMM)
    assert read(f"# May\n{GEMM}Total,3,5120,256,,,7.5\n") == read(GEMM)
    assert read(GEMM.replace("7.5", "7.5\0") + "\0" * 9) == read(GEMM)
    assert read(GEMM + GEMM)[0] == 2 * read(GEMM)[0]


@settings(max_examples=150)
@given(st.sampled_from([GEMM, MOE, TUNABLEOP]), st.data())
def test_a_cut_never_yields_a_shape_that_was_not_there(read, text, data):
    cut = text[: data.draw(st.integers(0, len(text)))]
    try:
        shapes, skipped = read(cut)
    except BadInput as error:
        assert "t.csv: " in str(error)
    else:
        assert shapes == read(text)[0][: len(shapes)]
        if cut.rstrip().splitlines()[-1].count(",") < text.splitlines()[-1].count(",") - 1:
            assert "truncated" in skipped[-1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("80,1,51", "it is truncated"),
        ("80,1,5,120,256,False,half,1", "it has 8 columns"),
        ("80,1,many,256,False,half,1", "N must be a whole number"),
        ("80,1,5.000,256,False,half,1", "N is '5.000', which is ambiguous"),
        ('80,"1,5,256,False,half,1', "it is truncated"),
        ("," * 20_000, "it has more than 16384 characters"),
    ],
    ids=range(6),
)
def test_an_odd_row_costs_only_itself(read, row, cause):
    shapes, (reason,) = read(f'{GEMM}{row}\n80,"7",8,9,False,half,1\n')
    assert shapes == ["3 5120 256 fp16 none", "7 8 9 fp16 none"]
    assert reason.startswith(f"line 3: {cause}")


@pytest.mark.parametrize(
    "row", ["GemmTunableOp_Half_TN,tn_4096_72_10", "Other,x,y,1", "x" * 20_000], ids=range(3)
)
def test_an_odd_row_of_tunableop_costs_only_itself(read, row):
    shapes, skipped = read(TUNABLEOP.replace("\n", f"\n{row}\n", 1))
    assert shapes == read(TUNABLEOP)[0]
    assert skipped[0].startswith("line 2: ")


def test_joined_tables_follow_their_own_headers_and_a_cell_may_span_lines(read):
    text = 'M,N,K,note\n1,2,3,"a\n4,5,6,b"\nK,N,M,note\n1,2,3,c\n'
    assert read(text) == (["1 2 3 bf16 none", "3 2 1 bf16 none"], [])


def test_a_flood_of_odd_rows_is_counted_whole(write):
    (content,) = read_files([write("t.csv", GEMM + "x\n" * 500)])
    assert (content.skipped.total(), len(content.skipped)) == (500, MAX_NAMED_FAULTS + 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GEMM.replace("5120", "many"), "line 2: N must be a whole number"),
        (GEMM.replace("5120", "5.000"), "ambiguous"),
        (GEMM.splitlines()[0], "lists no shapes"),
        ("name,age\nAda,36\n", "has no header of AITER's"),
        ("M,N,K\n\0", "it is not text"),
        ("M,N,K\n" + "\n" * MAX_LINES + "1,1,1", "too large"),
    ],
    ids=range(6),
)
def test_refusals(read, text, cause):
    with pytest.raises(BadInput, match=rf"t\.csv: .*{cause}"):
        read(text)


def test_a_file_with_too_many_shapes_costs_only_itself(write):
    rows = "".join(f"1,{n + 1},1\n" for n in range(MAX_SHAPES + 1))
    with pytest.raises(BadInput, match=r"t\.csv: one import queues at most"):
        keys_to_queue(read_files([path := write("t.csv", "M,N,K\n" + rows)]), [CPU])
    large, small = contents = read_files([path, write("u.csv", GEMM)])
    assert len(keys_to_queue(contents, [CPU])) == len(small.shapes) == 1
    assert "at most" in large.problem


@pytest.mark.slow
def test_shapes_are_queued_once_and_tuned(site, write):
    site.configure(trials=1)
    path = write("t.csv", "M,N,K,dtype\n3,16,16,fp16\n4,16,16,fp16\n4096,4096,4096,fp16\n")
    said = site.run("import", path).stdout
    assert "1 shapes were queued" in said
    assert "1 shapes cannot be tuned here" in said
    jobs = site.sql("SELECT * FROM jobs")
    assert site.json("import", path)["queued"] == 0
    assert site.sql("SELECT * FROM jobs") == jobs
    assert [winner["shape"]["m"] for winner in site.json("tune --queued")] == [4]
    site.run("wait --timeout 0")
