"""Everything that depends on the installed release of transformers. No other folder looks at the release."""
