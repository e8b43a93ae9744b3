"""Where keys and values live. This folder imports torch, and nothing of transformers.

Tensors are (rows, kv_heads, tokens, head_dim). A *column* is a token's index among all the tokens that its row has
seen, padding included: its index in the attention mask. A *slot* is a place in a storage.
"""
