"""Attention over a layer's spans and tail, where they lie: tensors in, tensors out.

Queries are (rows, heads, tokens, head_dim), keys and values are (rows, kv_heads, slots, head_dim), and outputs are
(rows, tokens, heads, head_dim), as transformers' attention interface returns them.
"""
