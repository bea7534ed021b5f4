import json

import pytest

_DENSE = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "vocab_size": 32001,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def model(tmp_path):
    """Writes the config of a dense model with these changes, and gives its path."""

    def write(**changes):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(_DENSE | changes))
        return str(path)

    return write
