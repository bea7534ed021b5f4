"""Whether vLLM answers the same with tuner in it as without. It needs a GPU, and no checkpoint.

    python bench/vllm_agreement.py run config.json exact.pt --dtype float32
    python bench/vllm_agreement.py run config.json stock.pt
    tuner run --kernels -- python bench/vllm_agreement.py run config.json ours.pt
    python bench/vllm_agreement.py compare exact.pt stock.pt ours.pt

Unlike `tuner bench --model`, whose random weights it has, this holds both engines against float32,
and takes an encoder. Each request is forced along the same tokens. `run` saves the logits of every
step, prompts and graph replays alike, or an encoder's embeddings. `compare` gives each file's error
relative to the first.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from tuner.benchmark.offline import OFFLINE
from tuner.benchmark.serving.compare import agreement
from tuner.benchmark.serving.engine import IN_PROCESS
from tuner.benchmark.serving.weights import randomize

LENGTHS, STEPS = (500, 300, 77, 64, 33, 17, 5), 8


def logits_of(engine: Any, prompts: list[dict[str, Any]]) -> torch.Tensor:
    from vllm import SamplingParams

    steps = []

    def watch(model: Any) -> None:
        compute = model.compute_logits

        def compute_and_keep(*args: Any, **kwargs: Any) -> torch.Tensor:
            logits = compute(*args, **kwargs)
            steps.append(logits.float().cpu())
            return logits

        model.compute_logits = compute_and_keep

    engine.apply_model(watch)
    forced = [
        SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, logit_bias={token: 100})
        for token in range(10, 10 + len(prompts))
    ]
    engine.generate(prompts, forced, use_tqdm=False)
    return torch.cat(steps)


def run(given: argparse.Namespace) -> None:
    os.environ.update(OFFLINE | IN_PROCESS)
    from vllm import LLM

    config = json.loads(given.config.read_text()) | {"num_hidden_layers": given.layers}
    is_encoder = config["model_type"] == "bert"
    options: dict[str, Any] = {"runner": "pooling"} if is_encoder else {"moe_backend": "triton"}
    if is_encoder:
        config["architectures"] = ["BertModel"]
    if not given.compiled:
        graphs = "NONE" if is_encoder else "FULL_DECODE_ONLY"
        options["compilation_config"] = {"mode": 0, "cudagraph_mode": graphs}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        if is_encoder:  # vLLM insists on a tokenizer for it
            Path(folder, "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
        engine = LLM(
            folder, served_model_name=given.config.stem, load_format="dummy", dtype=given.dtype,
            skip_tokenizer_init=not is_encoder, max_model_len=512, max_num_seqs=8,
            max_num_batched_tokens=1024, enable_prefix_caching=False,
            attention_backend="TRITON_ATTN", kv_cache_memory_bytes=2**28,
            gpu_memory_utilization=0.05, **options,
        )  # fmt: skip
        engine.apply_model(lambda model: randomize(dict(model.named_parameters())))
        prompts = [
            {
                "prompt_token_ids": [
                    (length + at * at) % config["vocab_size"] for at in range(length)
                ]
            }
            for length in LENGTHS
        ]
        if is_encoder:
            answers = engine.embed(prompts, use_tqdm=False)
            result = torch.tensor([answer.outputs.embedding for answer in answers])
        else:
            result = logits_of(engine, prompts)
    torch.save(result, given.out)


def compare(given: argparse.Namespace) -> None:
    exact = torch.load(given.files[0])
    for path in given.files[1:]:
        found = agreement(torch.load(path).numpy(), exact.numpy())
        print(f"{path.name} against {given.files[0].name}: {found}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    running, comparing = commands.add_parser("run"), commands.add_parser("compare")
    running.add_argument("config", type=Path)
    running.add_argument("out", type=Path)
    running.add_argument("--layers", type=int, default=4)
    running.add_argument("--dtype", default="bfloat16")
    running.add_argument("--compiled", action="store_true", help="as vLLM does by default")
    running.set_defaults(command=run)
    comparing.add_argument("files", type=Path, nargs="+")
    comparing.set_defaults(command=compare)
    given = parser.parse_args()
    given.command(given)


if __name__ == "__main__":
    main()
