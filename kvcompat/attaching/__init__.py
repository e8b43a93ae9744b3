"""`attach`: the one place where kvcompat enters a model."""
