"""One scorer a file, each written from its paper. `compression.methods` names them."""
