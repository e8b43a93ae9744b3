"""`attach`: the one place where kvcompat enters a model's forward pass.

Queries are (rows, heads, tokens, head_dim); keys and values are (rows, kv_heads, slots, head_dim).
"""
