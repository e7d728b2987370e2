# The hook makes its own environment with the versions that CI uses.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the import rules
        entry: tools/lint.sh
        language: script
        pass_filenames: false
        files: \.py$|^pyproject\.toml$
