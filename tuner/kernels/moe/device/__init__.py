"""Device code. A pair is one token with one of its top_k experts, numbered token by token."""
