site_name: lightning_distpart
strict: true
use_directory_urls: false

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_bases: false
            show_source: false
            show_root_heading: true
            docstring_section_style: list

nav:
  - Home: index.md
  - Getting started:
      - tutorial.md
      - idea.md
      - moving.md
      - examples.md
      - troubleshooting.md
  - Guides:
      - Ways in: [datamodule.md, strategy.md, audit.md, loaders.md]
      - Kinds of data:
          [sources.md, streams.md, libraries.md, tasks.md, tokens.md, packing.md, grouped.md, graphs.md, scatter.md, custom.md]
      - Reproducible runs: [virtual-devices.md, resume.md, randomness.md, predictions.md]
      - Finding faults: [bad-samples.md, bad-steps.md, timeouts.md, preview.md, testing.md]
  - Reference:
      - api.md
      - guarantees.md
      - strategy-rules.md
      - audit-checks.md
      - formats.md
      - compatibility.md
      - platforms.md
      - performance.md
      - architecture.md
