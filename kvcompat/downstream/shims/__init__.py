"""The shims of `install()`, one module for each subject. `registry` lists them."""
