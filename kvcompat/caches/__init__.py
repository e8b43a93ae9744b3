"""The public classes: a storage for each layer, and the operations on the whole."""
