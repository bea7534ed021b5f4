# Sourced by .ci/run. tests/amd also runs on the Triton that vLLM's ROCm image has.

export TUNER_TEST_TRITON38=${TUNER_TEST_TRITON38:-$PWD/.venv/triton38}
install_aside "$TUNER_TEST_TRITON38" 'triton==3.8.*'
