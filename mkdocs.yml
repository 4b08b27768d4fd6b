site_name: dstream
site_description: Spark Streaming for Python people, on Dask, with no JVM
site_dir: build/site

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

hooks: [tools/site_hooks.py]

plugins:
  - search: {separator: '[\s\-,.()]+'}
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [tools/doctest_blocks.py]
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            inherited_members: true
            members_order: alphabetical
            separate_signature: true
            line_length: 72
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Getting started:
      - index.md
      - quickstart.md
      - notebooks.md
      - porting.md
      - dataframes.md
      - spark-and-flink.md
  - Task guides:
      - Writing a job: [tables.md, sql.md, aggregates.md, over.md, joins.md, change-data-capture.md, udfs.md, functions-and-state.md, dstreams.md, rdd.md, models.md, testing.md]
      - Time: [late-data.md, backfill.md]
      - Reading and writing: [reading-files.md, log-files.md, writing-files.md, kafka.md, avro-and-protobuf.md, databases.md, delta.md, connectors.md]
      - Operating a job: [running.md, monitoring.md, debugging.md, deploying.md, scaling.md]
  - Concepts:
      - concepts.md
      - event-time.md
      - checkpoints.md
      - glossary.md
      - design.md
  # The hooks put the generated pages first: the API, the command line and the settings.
  - Reference:
      - errors.md
      - csv-and-json.md
      - benchmarks.md
      - CHANGELOG.md
      - development.md
