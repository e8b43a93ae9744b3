"""Where keys and values live. This folder imports torch, and nothing of transformers.

Tensors are (rows, kv_heads, tokens, head_dim). A *column* is a token's index in the attention mask, so padding has
columns too. A *slot* is a place in memory for one token of one head.
"""
