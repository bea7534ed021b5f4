"""The device code of attention."""
