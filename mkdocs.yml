# ./dev docs builds this site. docs/hooks.py chooses its files, and fills in the reference.
site_name: staticgraph
site_dir: build/site
use_directory_urls: false
hooks: [docs/hooks.py]

nav:
  - Overview: README.md
  - docs/tutorial.md
  - docs/pytorch.md
  - docs/models.md
  - docs/running.md
  - docs/shipping.md
  - docs/command.md
  - docs/troubleshooting.md
  - docs/platforms.md
  - docs/performance.md
  - docs/architecture.md
  - docs/reference.md
  - examples/README.md
  - CHANGELOG.md

# Under --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # The site loads nothing from other servers.
  navigation_depth: 3

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            extensions: [docs/hooks.py]
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
