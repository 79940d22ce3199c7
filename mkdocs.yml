site_name: wow
site_description: Event-sourced aggregates and durable entities for Trio
strict: true
theme:
  name: readthedocs
exclude_docs: |
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [{toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - index.md
  - Tutorials:
      - tutorials/bank.md
      - tutorials/permits.md
      - tutorials/order.md
      - tutorials/transfer.md
      - tutorials/double_charge.md
      - tutorials/starlette_orders.md
      - tutorials/fastapi_orders.md
  - Building:
      - aggregates.md
      - entities.md
      - values.md
      - consumers.md
      - queries.md
      - query.md
      - asyncio.md
      - testing.md
      - simulation.md
      - journal.md
  - Running:
      - evolving.md
      - operating.md
      - observing.md
      - scaling.md
  - Relying on it:
      - guarantees.md
      - durability.md
      - performance.md
      - comparison.md
  - Reference:
      - reference/wow.md
      - reference/query.md
      - reference/aio.md
      - reference/journal.md
      - reference/testing.md
  - Inside:
      - architecture.md
      - records.md
      - sqlite-format.md
      - journal-format.md
      - postgres-format.md
      - query-protocol.md
