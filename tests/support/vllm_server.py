"""`vllm serve` as the README starts it, on loopback, with a small model."""

import json
import shlex
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.installation import ROOT, is_alive, until

MODEL = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "max_position_embeddings": 64, "initializer_range": 0.2,
    "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
    "num_key_value_heads": 2, "head_dim": 32,
}  # fmt: skip
# These limits leave few shapes to tune.
OPTIONS = """
    --max-model-len 64 --max-num-seqs 1 --max-num-batched-tokens 2 --block-size 16
    --skip-tokenizer-init --dtype float32 --enforce-eager --kv-cache-memory-bytes 2097152
    --compilation-config {"mode":0,"custom_ops":["none"]} --served-model-name small
"""


def reserve_port():
    """Bound and not listening: a server that names the port gets it, and no other socket does."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


class HttpServer:
    def __init__(self, site, folder, *options):
        config = AutoConfig.for_model("qwen3_moe", **MODEL)
        self._reference = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        self._reference.eval().save_pretrained(folder / "model")
        self._reservation = reserve_port()
        self._port = self._reservation.getsockname()[1]
        lines = (ROOT / "README.md").read_text().splitlines()
        words = shlex.split(next(x for x in lines if "--tune" in x and "vllm serve" in x), True)
        words[words.index("--tune") + 1] = "20m"  # so that no machine is too slow
        at = words.index("vllm")
        words[at : at + 3] = (
            sys.executable,
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            folder / "model",
        )
        address = "--host", "127.0.0.1", "--port", str(self._port)
        self._command = [sys.executable, "-m", *words, *OPTIONS.split(), *address, *options]
        self._environment = site.environment | {
            "VLLM_SERVER_DEV_MODE": "1",  # for collective_rpc
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # so that vLLM is imported once
        }
        del self._environment["VLLM_ENABLE_V1_MULTIPROCESSING"]
        self.log = folder / "server.log"

    @contextmanager
    def started(self):
        with self.log.open("w") as log:
            process = psutil.Popen(
                self._command, env=self._environment, stdout=log, stderr=subprocess.STDOUT
            )
        try:
            yield process
        finally:
            family = process.children(recursive=True) if is_alive(process) else []
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                process.terminate()
                process.wait(60)
            for each in filter(is_alive, [process, *family]):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            self._reservation.close()

    @contextmanager
    def serving(self):
        with self.started() as process:
            until(lambda: not is_alive(process) or self._is_ready(), seconds=1500)
            assert is_alive(process), self.log.read_text()
            yield

    def post(self, route, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}/{route}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)

    def error_on(self, prompt):
        """The largest difference from transformers in the log-probability of a generated token."""
        (answer,) = self.post(
            "v1/completions", model="small", prompt=prompt, temperature=0, max_tokens=3, logprobs=0,
            ignore_eos=True, return_token_ids=True, return_tokens_as_token_ids=True,
        )["choices"]  # fmt: skip
        tokens, found = answer["token_ids"], torch.tensor(answer["logprobs"]["token_logprobs"])
        logits = self._reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        return (logits.log_softmax(-1)[range(3), tokens] - found).abs().max().item()

    def _is_ready(self):
        return "Application startup complete" in self.log.read_text()
