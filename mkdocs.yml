site_name: Composer
site_dir: build/site
strict: true
theme: readthedocs
hooks: [tools/site_pages.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warnings: false }
            filters: ["!^_"]
            heading_level: 1
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
nav:
  - README.md
  - Manual:
      - finetuning.md
      - language-models.md
      - recommending.md
      - trainer.md
      - models.md
      - data.md
      - time.md
      - events.md
      - methods.md
      - checkpoints.md
      - logging.md
      - profiling.md
      - distributed.md
      - recipes.md
      - tuning.md
      - plugins.md
      - architecture.md
      - benchmarks.md
      - migrating.md
