import pytest

from tuner.text import read_text

BODY = "M,N,K\r\n3,5120,256\r\n"


@pytest.fixture
def read(tmp_path):
    def read_bytes(content):
        (path := tmp_path / "file").write_bytes(content)
        return read_text(path, 2**20)

    return read_bytes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["a", BODY, f"Größe 行列 🙂\n{BODY}", f"# coding: cp037\n{BODY}"])
def test_a_byte_order_mark_tells_the_encoding_and_is_dropped(read, encoding, text):
    assert read(f"\ufeff{text}".encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("text", ["", "5’120", "5\xa0120", "µs", f"Größen – Mai\n{BODY}"])
def test_utf_8_and_western_windows_read_exactly(read, encoding, text):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("title", "encoding"), [("Размеры", "cp1251"), ("行列、サイズ", "cp932"), ("Größe ü", "cp850")]
)
def test_other_code_pages_keep_their_ascii(read, title, encoding):
    assert read(f"{title}\n{BODY}".encode(encoding)).endswith(f"\n{BODY}")
