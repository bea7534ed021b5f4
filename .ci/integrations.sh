# What tests/integrations needs. Sourced by .ci/run, which defines both installers.

pip_install "transformers>=5.17,<6" einops
# Their requirements would replace torch or Triton.
pip_install --no-deps fla-core==0.6.0 liger-kernel==0.8.5

export TUNER_TEST_TRITON39=${TUNER_TEST_TRITON39:-$PWD/.venv/triton39}
install_aside "$TUNER_TEST_TRITON39" triton==3.9.0

export TUNER_TEST_MODEL=${TUNER_TEST_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
