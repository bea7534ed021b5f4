"""Whether vLLM answers the same with tuner in it as without. It needs a GPU, and no checkpoint.

    python bench/vllm_agreement.py run config.json exact.pt --dtype float32
    python bench/vllm_agreement.py run config.json stock.pt
    tuner run --kernels -- python bench/vllm_agreement.py run config.json ours.pt
    python bench/vllm_agreement.py compare exact.pt stock.pt ours.pt

Weights are random, the same in every run, and scaled as a trained model's are: vLLM's own dummy
weights are so small that no layer would show in the result. Each request is forced along the same
tokens. `run` saves the logits of every step, prompts and graph replays alike, or an encoder's
embeddings. `compare` gives each file's error relative to the first.
"""

import argparse
import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that batches are the same, and within reach
}  # fmt: skip
LENGTHS, STEPS = (500, 300, 77, 64, 33, 17, 5), 8
FP8_SPREAD = 48


@torch.no_grad()
def randomize(model: torch.nn.Module) -> None:
    for name, weight in model.named_parameters():
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        drawn = torch.randn(weight.shape, generator=generator, device=weight.device)
        if "weight_scale" in name:
            drawn = (1 + drawn / 8).abs() / (FP8_SPREAD * (128 * weight.shape[-1]) ** 0.5)
        elif weight.element_size() == 1:
            drawn = (FP8_SPREAD * drawn).clamp(-240, 240)
        elif weight.ndim > 1:
            drawn *= 1 if "embed" in name else weight.shape[-1] ** -0.5
        elif name.endswith(("weight", "bias")):
            drawn = drawn / 8 + name.endswith("weight")
        else:
            continue
        weight.data.copy_(drawn.bfloat16())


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
    os.environ.update(ENVIRONMENT)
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
        engine.apply_model(randomize)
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
        result = torch.load(path)
        errors = (result - exact).norm(dim=-1) / exact.norm(dim=-1)
        same = (result.argmax(-1) == exact.argmax(-1)).sum()
        print(
            f"{path.name} against {given.files[0].name}: median error {errors.median():.4f}, "
            f"worst {errors.max():.4f}; the same largest entry in {same} of {len(exact)} rows"
        )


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
