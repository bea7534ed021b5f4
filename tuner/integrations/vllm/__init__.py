"""The vLLM plugin. vLLM calls `register` in each of its processes, and any exception is fatal."""

import os

VARIABLE = "TUNER_VLLM"


def register() -> None:
    """Does nothing, and imports nothing, unless TUNER_VLLM asks for it."""
    if not os.environ.get(VARIABLE, "").strip():
        return
    try:
        from tuner.integrations.vllm import plugin

        plugin.activate()
    except Exception as error:
        import logging

        logging.getLogger("tuner").warning("tuner: not in effect in vLLM: %r", error)
