site_name: prefect-calibration
site_dir: build/manual
# With one file for each page, the built manual also opens without a web server.
use_directory_urls: false
strict: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # Web fonts would be fetched from another host.
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

extra_css: [manual.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: false
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false

nav:
  - index.md
  - Tutorials:
      - tutorials/first-monitor.md
      - tutorials/go-live.md
      - tutorials/hospital.md
      - tutorials/bank.md
      - tutorials/insurer.md
  - How-to guides:
      - how-to/measure.md
      - how-to/backtest.md
      - how-to/connect.md
      - how-to/validation-set.md
      - how-to/quality.md
      - how-to/kinds.md
      - how-to/weights-and-censoring.md
      - how-to/schedule.md
      - how-to/prefect-ui.md
      - how-to/tasks.md
      - how-to/alerts.md
      - how-to/many-monitors.md
      - how-to/incidents.md
      - how-to/causes.md
      - how-to/recent-days.md
      - how-to/recalibration.md
      - how-to/versions.md
      - how-to/report.md
      - how-to/results.md
      - how-to/changes.md
  - Reference:
      - reference/settings.md
      - reference/commands.md
      - reference/python.md
      - reference/source-tables.md
      - reference/databases.md
      - reference/metrics.md
      - reference/statuses.md
      - reference/json.md
      - reference/store.md
      - reference/benchmarks.md
      - glossary.md
  - Methods:
      - methods/alarm-rule.md
      - methods/recent-days.md
      - methods/comparisons.md
      - methods/recalibration.md
      - methods/studies.md
