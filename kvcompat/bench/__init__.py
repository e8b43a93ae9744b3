"""What `kvcompat bench` measures: speed against transformers' own caches, and recall against bytes."""
