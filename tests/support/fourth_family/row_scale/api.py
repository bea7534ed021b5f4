from row_scale.tunable import TUNABLE

_operator = TUNABLE.operator


def row_scale(x, weight, shift=0.0, *, out=None, config=None):
    return _operator((x, weight, out), (shift,), config)
