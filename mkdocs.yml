site_name: hashweave
site_dir: build/docs
strict: true
use_directory_urls: false  # so that the pages open from a disk
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options:  # a test checks the arguments, also those that torch's classes hand down
              warn_missing_types: false
              warn_unknown_params: false
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - concepts.md
  - With your data:
      - estimators.md
      - input-files.md
      - ranking.md
      - recommending.md
      - budget.md
      - production.md
      - predicting.md
      - serving.md
  - With your own model:
      - embeddings.md
      - schemes.md
      - compress.md
      - quantize.md
      - dense.md
      - plain-tables.md
      - optimizers.md
      - pytorch.md
      - porting.md
  - Reference:
      - reference/estimators.md
      - reference/serving.md
      - reference/layers.md
      - reference/schemes.md
      - reference/compression.md
      - reference/optimizers.md
      - reference/compat.md
      - command-line.md
      - training.md
      - formats.md
      - benchmarks.md
      - architecture.md
