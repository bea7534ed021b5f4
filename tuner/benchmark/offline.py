"""The environment that keeps a benchmark's vLLM off the network."""

# Without these, vLLM sends usage statistics, and looks for a route out and for FlashInfer's server.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1", "VLLM_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo", "FLASHINFER_CUBINS_REPOSITORY": "file:///dev/null",
}  # fmt: skip
