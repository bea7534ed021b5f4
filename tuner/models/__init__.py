"""From a model's config.json to the shapes that serving it launches."""

from tuner.models.plan import Launch, ModelPlan, plan_model

__all__ = ["Launch", "ModelPlan", "plan_model"]
