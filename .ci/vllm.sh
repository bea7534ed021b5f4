# Sourced by .ci/run. The oldest and the newest vLLM that the plugin supports, each in a folder of
# its own. Their requirements would replace torch and Triton, so only what the tests import is added.

TUNER_TEST_VLLM=
for release in 0.24.0 0.35.0; do
    folder=$PWD/.venv/vllm-$release
    install_aside "$folder" --no-compile --only-binary=:all: "vllm==$release"
    TUNER_TEST_VLLM+=${TUNER_TEST_VLLM:+:}$folder
done
export TUNER_TEST_VLLM

pip_install aiohttp anthropic blake3 cachetools cbor2 cloudpickle depyf diskcache \
    'fastapi>=0.133,<0.137' ijson jsonschema lark loguru model-hosting-container-standards msgspec \
    openai openai-harmony orjson partial-json-parser pillow prometheus-fastapi-instrumentator \
    protobuf py-cpuinfo pybase64 pydantic 'pydantic-extra-types[pycountry]' python-json-logger \
    python-multipart pyzmq requests sentencepiece setproctitle tiktoken uvicorn uvloop watchfiles
pip_install --no-deps apache-tvm-ffi compressed-tensors==0.17.0 llguidance mistral_common xgrammar
