"""The layers of a worker's loaded models, who serves each, and the limits on their batches."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tuner.core.key import Key, digest, source_digest
from tuner.core.target import Target
from tuner.integrations.engines.fallback import problem_of
from tuner.integrations.engines.served import Contest, Served, declared
from tuner.integrations.engines.workload import Layer
from tuner.integrations.vllm import ENGINE, configs, fp8, linear, vision
from tuner.integrations.vllm.compile_cache import separate_compile_cache
from tuner.integrations.vllm.tunables import VLLM_LINEAR, VLLM_MOE
from tuner.models.serving import MAX_NUM_BATCHED_TOKENS, STEPS_PER_IMAGE, Serving

_TOWER_ATTENTION = "MMEncoderAttention"
_PROMPT_LOGITS = 1024  # rows of the output head at a time, for the log-probabilities of prompts


class Found(NamedTuple):
    kind: str  # a part of TUNER_VLLM, or "tower attention"
    module: Any
    served: Served | str  # or why it is not on tuner's kernel
    limits: Serving
    frequency: float
    usual_rows: int | None = None


def layers_of(worker: Any) -> list[Found]:
    limits, found = _limits(worker.vllm_config), {}
    patches = MAX_NUM_BATCHED_TOKENS  # all larger batches share this one's binaries
    of_tower = replace(limits, max_model_len=patches, max_num_batched_tokens=patches)
    # The newer model runner asks for prompts' log-probabilities in its own warm-up too.
    sampled = limits.logit_counts()[-1]
    logits = max(sampled, min(_PROMPT_LOGITS, limits.max_num_batched_tokens))
    of_head = replace(limits, max_num_batched_tokens=logits)
    # Experts get the tokens of all data-parallel ranks.
    gathered = limits.max_num_batched_tokens * worker.parallel_config.data_parallel_size
    of_experts = replace(limits, max_num_batched_tokens=gathered)
    for model in _models(worker):
        towers = {id(each) for tower in _towers(model) for each in tower.modules()}
        expanding = _context_projections(model, limits)
        # A head that is tied to the embedding is that very module, under a second name.
        for name, module in model.named_modules(remove_duplicate=False):
            is_head = name.endswith("lm_head") or "ParallelLMHead" in class_names(module)
            if (classified := _classify(module, is_head)) is None:
                continue
            kind, verdict = classified
            if id(module) in towers:
                found[id(module)] = Found(kind, module, verdict, of_tower, 1 / STEPS_PER_IMAGE)
            elif is_head:
                found[id(module)] = Found(kind, module, verdict, of_head, 1, sampled)
            else:
                its = of_experts if kind == "moe" else limits
                found[id(module)] = Found(kind, module, verdict, expanding.get(id(module), its), 1)
    return list(found.values())


def served(layers: list[Found]) -> list[Layer]:
    return [Layer(each.served, *each[3:]) for each in layers if isinstance(each.served, Served)]


def fix_graph(layers: list[Found], config: Any) -> None:
    """Once the races are settled, and before torch.compile traces the model."""
    traced = [(_fix_route(each), *_as_traced(each)) for each in layers]
    separate_compile_cache(config, layers=digest(*traced))


def own_keys(layers: list[Found], target: Target, *, contested: bool = False) -> list[Key]:
    """Of layers on those of vLLM's Triton kernels that take configs. The most costly first.

    Layers that always are, or else the buckets that those kernels keep in `contested` layers.
    """
    kinds = {
        "moe": (VLLM_MOE, experts_of, configs.moe_shape),
        "linear": (VLLM_LINEAR, fp8.kernel_of, configs.gemm_shape),
    }
    weights: dict[Key, float] = {}
    for each in (each for each in layers if each.kind in kinds):
        tunable, kernel_of, shape_of = kinds[each.kind]
        for rows in _kept_rows(each) if contested else _uncontested_rows(each):
            if shape := shape_of(kernel_of(each.module), each.module, rows):
                key = Key.of(tunable, shape, target)
                weights[key] = each.limits.weight(tunable.cost(shape), rows)
    return sorted(weights, key=weights.__getitem__, reverse=True)


def describe(layers: list[Found]) -> Iterator[str]:
    problems: dict[str, Counter[str | None]] = defaultdict(Counter)
    for each in layers:
        problem = each.served if isinstance(each.served, str) else None
        if (contest := _contest_of(each)) and not contest.is_ever_ours:
            problem = f"they use {contest.incumbent}"
        problems[each.kind][problem] += 1
    for kind, counts in sorted(problems.items()):
        if kind.removeprefix("tower ") in ENGINE.parts:
            ours = counts.pop(None, 0)
            why = "; ".join(map(str, counts))
            line = f"{kind}: {ours} layers on tuner's kernel, {counts.total()} on vLLM's"
            yield f"{line} ({why})" if why else line


def experts_of(layer: Any) -> Any:
    kernel = getattr(layer.quant_method, "moe_kernel", None)
    return kernel.fused_experts if kernel else layer.quant_method


def class_names(value: Any) -> set[str]:
    """Classes are known by name, so that none is imported."""
    return {each.__name__ for each in type(value).__mro__}


def _fix_route(layer: Found) -> str | None:
    if layer.kind != "linear" or not isinstance(layer.served, Served):
        return None
    return fp8.route(layer.module) or (linear.route(layer.module) if layer.served.contest else None)


def _as_traced(layer: Found) -> tuple[Any, ...]:
    """What a cached graph takes for granted: who runs the layer, and so its weights' layout."""
    owners = (getattr(layer.module, name, None) for name in ("quant_method", "impl"))
    source = source_digest(layer.served.tunable) if isinstance(layer.served, Served) else None
    return *(type(owner).__name__ for owner in owners), source


def _contest_of(layer: Found) -> Contest | None:
    return layer.served.contest if isinstance(layer.served, Served) else None


def _kept_rows(layer: Found) -> list[int]:
    if (contest := _contest_of(layer)) is None or not contest.is_triton:
        return []
    return [rows for rows in layer.limits.token_counts() if not contest.is_ours(rows)]


def _uncontested_rows(layer: Found) -> list[int]:
    if layer.kind == "moe":
        is_theirs = type(experts_of(layer.module)).__name__ in configs.EXPERTS
    else:
        is_theirs = isinstance(layer.served, str)
    return layer.limits.token_counts() if is_theirs else []


def _limits(config: Any) -> Serving:
    scheduler, draft = config.scheduler_config, config.speculative_config
    return Serving(
        tp=config.parallel_config.tensor_parallel_size,
        expert_parallel=config.parallel_config.enable_expert_parallel,
        max_model_len=config.model_config.max_model_len,
        max_num_seqs=scheduler.max_num_seqs,
        max_num_batched_tokens=scheduler.max_num_batched_tokens,
        block_size=config.cache_config.block_size,
        draft_tokens=(draft and draft.num_speculative_tokens) or 0,
        dtype=str(config.model_config.dtype),
        kv_dtype=config.cache_config.cache_dtype,
        every_batch=False,
    )


def _models(worker: Any) -> Iterator[Any]:
    yield worker.get_model()
    for name in ("drafter", "speculator"):  # in vLLM's two model runners
        draft = getattr(getattr(worker.model_runner, name, None), "model", None)
        if hasattr(draft, "named_modules"):
            yield draft


def _context_projections(model: Any, limits: Serving) -> dict[int, Serving]:
    """MLA expands a prompt's context in chunks, which can have more rows than a step."""
    found: dict[int, Serving] = {}
    for layer in (each for each in model.modules() if "MLAAttention" in class_names(each)):
        chunk = min(layer.chunked_prefill_workspace_size, MAX_NUM_BATCHED_TOKENS)
        its = replace(limits, max_num_batched_tokens=max(chunk, limits.max_num_batched_tokens))
        if layer.kv_b_proj is not None:  # under LoRA it wraps the projection
            found |= dict.fromkeys(map(id, layer.kv_b_proj.modules()), its)
    return found


def _towers(module: Any) -> Iterator[Any]:
    """The largest modules that have a tower's attention and no other."""
    inside = {name for each in module.modules() for name in class_names(each)}
    if _TOWER_ATTENTION in inside and not inside & {"Attention", "MLAAttention"}:
        yield module
    elif _TOWER_ATTENTION in inside:
        for child in module.children():
            yield from _towers(child)


def _classify(layer: Any, is_head: bool) -> tuple[str, Served | str] | None:
    classes = class_names(layer)
    for owner in (layer, getattr(layer, "impl", None)):
        if (told := declared(owner)) is not None:
            return told.part, problem_of(owner) or told
    if classes & {"Attention", "MLAAttention"} and hasattr(layer, "impl"):
        return "attention", _ask(layer.impl, layer)
    if _TOWER_ATTENTION in classes:
        return "tower attention", vision.served(layer)
    if "RoutedExperts" in classes:
        return "moe", _ask(experts_of(layer), layer)
    if "LinearBase" in classes or (is_head and hasattr(layer, "quant_method")):
        return "linear", fp8.served(layer) or linear.served(layer)
    return None


def _ask(implementation: Any, layer: Any) -> Served | str:
    """tuner's own classes are made without their layer, so they are asked with it."""
    if not hasattr(implementation, "served"):
        return f"they use {type(implementation).__name__}"
    return problem_of(implementation) or implementation.served(layer)
