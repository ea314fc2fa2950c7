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
  - Getting started: [index.md, tutorial.md, jobs.md, examples.md, guarantees.md, troubleshooting.md]
  - Ways in: [datamodule.md, strategy.md, audit.md, loaders.md]
  - Kinds of data: [sources.md, streams.md, libraries.md, tasks.md, tokens.md, graphs.md]
  - Long runs: [virtual-devices.md, resume.md, randomness.md, failures.md, clusters.md]
  - Reference: [api.md, platforms.md, compatibility.md, performance.md, formats.md, architecture.md]
