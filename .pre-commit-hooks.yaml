- id: shapecheck
  name: shapecheck
  description: Check the PyTorch models listed in pyproject.toml for mistakes and exceeded budgets.
  entry: shapecheck
  # The models import the project's own dependencies, so the hook runs in the project's environment.
  language: system
  files: \.(py|ipynb)$|(^|/)pyproject\.toml$
  pass_filenames: false
