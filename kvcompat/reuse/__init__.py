"""What a cache stands for: its record of tokens, the model's fingerprint, and the plan that follows from them.

Work is skipped only on proof. Whatever is not recognised counts as different, which is slower and never wrong.
"""
