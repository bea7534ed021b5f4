"""Names the layer that a shape belongs to: its fields without those that vary from call to call."""

from tuner.core.fields import Count, Shape, shape_text
from tuner.core.tunable import Tunable

_USUALLY_EQUAL = {"v_dim": "head_dim", "kv_dtype": "dtype"}


def layer_text(tunable: Tunable, shape: Shape) -> str:
    """Fields that have their usual value are left out too."""
    plain = {
        field.name
        for field in tunable.fields
        if isinstance(field, Count)
        or shape.get(field.name) in (field.default, shape.get(_USUALLY_EQUAL.get(field.name, "")))
    }
    return shape_text({name: value for name, value in shape.items() if name not in plain})
