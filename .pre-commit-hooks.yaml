- id: kvcompat-fix
  name: kvcompat fix
  description: Rewrite code so that it runs on every release of transformers.
  entry: kvcompat fix
  language: python
  types: [python]
  require_serial: true
- id: kvcompat-scan
  name: kvcompat scan
  description: List the code and the pins that break on newer releases of transformers.
  entry: kvcompat scan
  language: python
  files: (\.pyw?|(^|/)(pyproject\.toml|setup\.cfg|Pipfile)|(requirements|constraints).*\.(txt|in)|environment[^/]*\.ya?ml)$
  require_serial: true
