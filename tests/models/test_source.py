"""Where a config comes from. The Hub is a server on loopback."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tuner.core.errors import BadInput
from tuner.models import plan_model
from tuner.models.source import MAX_CONFIG_BYTES, load_config

PLAN = "plan --target gfx942:304 --model"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        is_known = self.path.startswith("/acme/small/resolve/")
        self.content = self.server.files.get(self.path.rpartition("/")[2]) if is_known else None
        found = self.content is not None
        gated = self.path.startswith("/acme/gated/")
        self.send_response(200 if found else 403 if gated else 404)
        self.send_header("Content-Length", str(len(self.content or b"")))
        self.send_header("X-Repo-Commit", "1" * 40)
        if found:
            self.send_header("ETag", f'"{len(self.content)}"')
        elif is_known:
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.end_headers()
        return found

    def do_GET(self):
        if self.do_HEAD():
            self.wfile.write(self.content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(site, model, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked = {"config.json": Path(model()).read_bytes()}, []
        for name in list(site.environment):
            if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
                del site.environment[name]
        site.environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_name_fetches_only_configs_and_then_works_offline(site, hub, model):
    expected = site.json(PLAN, model())
    assert site.json(PLAN, "acme/small@v2") == expected
    assert {path.rpartition("/")[2] for path in hub.asked} == {
        "config.json",
        "hf_quant_config.json",
    }
    assert "/v2/" in hub.asked[0]
    assert site.json(PLAN, "acme/small@v2", HF_HUB_OFFLINE="1") == expected


@pytest.mark.slow
def test_modelopts_side_file_is_fetched_too(site, hub):
    hub.files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "FP8"}}'
    assert "fp8_tensor" in {row["shape"].get("quant") for row in site.json(PLAN, "acme/small")}


@pytest.mark.slow
def test_names_that_cannot_be_fetched(site, hub):
    assert "no file, folder or Hugging Face model" in site.refusal(PLAN, "acme/absent")
    assert "HF_TOKEN" in site.refusal(PLAN, "acme/gated", status=1)
    assert "cannot be reached" in site.refusal(PLAN, "acme/small", status=1, HF_HUB_OFFLINE="1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_and_a_file_as_editors_save_it(model, tmp_path, encoding):
    path = Path(model())
    expected = plan_model(str(path))
    text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
    path.write_bytes(text.encode(encoding))
    assert plan_model(str(tmp_path)) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"hidden_size": 4', "not valid JSON"),
        (b"[1]", "no JSON object"),
        (b"[" * 10**5, "not valid"),
    ],
    ids=["truncated", "list", "nested"],
)
def test_files_that_are_no_config(tmp_path, content, cause):
    (tmp_path / "x.json").write_bytes(content)
    with pytest.raises(BadInput, match=rf"x\.json .*{cause}"):
        load_config(str(tmp_path / "x.json"))


def test_paths_that_hold_no_config(tmp_path):
    weights = tmp_path / "model.safetensors"
    weights.touch()
    os.truncate(weights, MAX_CONFIG_BYTES + 1)
    for path, cause in (
        (weights, "too large: the limit is 16 MiB"),
        (tmp_path, "holds no config.json"),
        (tmp_path / "absent", "there is no file or folder"),
        ("absent.json", "there is no file or folder"),
        ("", "the model must be"),
    ):
        with pytest.raises(BadInput, match=cause):
            load_config(str(path))
