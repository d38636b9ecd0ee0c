site_name: guardrail
site_description: Stop an LLM application from serving hallucinations.
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/package] # `make docs` lays the folders out there as they are installed
          options:
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Quick start: index.md
  - Guides:
      - guides/rag.md
      - guides/agents.md
      - guides/memory.md
      - guides/local-models.md
      - guides/streaming.md
      - guides/providers.md
      - guides/gateway.md
      - guides/rollout.md
      - guides/evaluation.md
      - guides/audit.md
      - guides/extending.md
  - How it works:
      - methods/judge.md
      - methods/inv-entropy.md
      - methods/euq.md
      - methods/calibration.md
      - benchmarks.md
      - architecture.md
  - Reference:
      - reference/policy.md
      - reference/detectors.md
      - reference/data-files.md
      - reference/http.md
      - reference/python.md
      - reference/compatibility.md
