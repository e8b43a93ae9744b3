"""The Triton backend. Importing its modules needs Triton."""
