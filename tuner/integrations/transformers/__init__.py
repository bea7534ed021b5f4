"""Importing this offers transformers `attn_implementation="tuner"` and its like for experts."""

from transformers.integrations.moe import ExpertsInterface
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from tuner.integrations.transformers.attention import attention, attention_mask
from tuner.integrations.transformers.experts import experts

AttentionInterface.register("tuner", attention)
AttentionMaskInterface.register("tuner", attention_mask)  # without it, padding would be ignored
ExpertsInterface.register("tuner", experts)
