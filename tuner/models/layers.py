"""Names the layer that a shape belongs to: its fields without those that vary from call to call."""

from tuner.core.fields import Count, Shape, shape_text
from tuner.core.tunable import Tunable


def layer_text(tunable: Tunable, shape: Shape) -> str:
    """Fields that have their default are left out too."""
    plain = {
        field.name
        for field in tunable.fields
        if isinstance(field, Count) or shape.get(field.name) == field.default
    }
    return shape_text({name: value for name, value in shape.items() if name not in plain})
