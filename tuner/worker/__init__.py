"""The processes that compile, verify and time: the only tuning code that touches a GPU."""
