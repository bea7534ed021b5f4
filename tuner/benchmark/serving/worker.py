"""One vLLM engine in a process of its own. Its argument is the file that it logs to."""

import os
import sys
import traceback
from itertools import count
from statistics import median
from time import perf_counter
from typing import Any

from tuner.benchmark.serving.traffic import Limits, Request
from tuner.core.errors import TunerError
from tuner.worker.serve import Reply, serve


class Server:
    def __init__(self, log: str) -> None:
        from vllm import LLM  # now, beside the other engine's import

        self._new_engine, self._ids = LLM, map(str, count())
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for stream in (1, 2):
            os.dup2(descriptor, stream)

    def start(self, options: dict[str, Any]) -> Reply:
        began = perf_counter()
        try:
            self._llm = self._new_engine(**options)
        except Exception:
            traceback.print_exc()
            raise
        seconds, config = perf_counter() - began, self._llm.llm_engine.vllm_config
        model, scheduler = config.model_config, config.scheduler_config
        if model.runner_type != "generate":
            raise TunerError("the model generates no tokens")
        limits = Limits(
            model.max_model_len, scheduler.max_num_seqs, scheduler.max_num_batched_tokens,
            model.get_vocab_size(),
        )  # fmt: skip
        return {"seconds": seconds, "limits": limits}

    def generate(self, requests: list[Request]) -> Reply:
        """Steps the engine by hand, to see when each token comes."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine, new_tokens = self._llm.llm_engine, {}
        first: dict[str, float] = {}
        last: dict[str, float] = {}
        began = perf_counter()
        for prompt, new in requests:
            sampling = SamplingParams(
                temperature=0, max_tokens=new, ignore_eos=True, detokenize=False,
                output_kind=RequestOutputKind.DELTA,
            )  # fmt: skip
            new_tokens[request_id := next(self._ids)] = new
            engine.add_request(request_id, {"prompt_token_ids": prompt}, sampling)
        while engine.has_unfinished_requests():
            outputs, now = engine.step(), perf_counter() - began
            for output in outputs:
                first.setdefault(output.request_id, now)
                last[output.request_id] = now
        per_token = ((last[each] - first[each]) / (new - 1) for each, new in new_tokens.items())
        return {
            "seconds": max(last.values()),
            "first_token_ms": 1e3 * median(first.values()),
            "per_token_ms": 1e3 * median(per_token),
        }

    def save_logits(self, requests: list[Request], path: str) -> Reply:
        """The engine is of no use afterwards."""
        self._llm.collective_rpc("tuner_record_logits")
        self.generate(requests)
        return {"layouts": self._llm.collective_rpc("tuner_save_logits", args=(path,))}


if __name__ == "__main__":
    serve(lambda: Server(sys.argv[1]))
