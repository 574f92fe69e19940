# `make docs` builds the manual in site/, and fails on any dead link or anchor.
site_name: Ratekeeper
strict: true
use_directory_urls: false # The built pages then also open from disk.
theme: {name: readthedocs, highlightjs: false}
extra_css: [docs/site.css]

hooks: [docs/mkdocs_hooks.py]
extra:
  # The pages may link to these files and folders.
  published:
    - "*.md"
    - LICENSE
    - Dockerfile
    - docker-compose.yml
    - docs/*
    - examples
    - examples/**/*
    - deploy
    - deploy/**/*
    - proto/**/*

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # Headings get the anchors that GitHub gives them.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Tutorial:
      - README.md
      - docs/index.md
      - docs/tutorial.md
  - Jobs:
      - docs/gateways.md
      - docs/plans.md
      - docs/budgets.md
      - docs/login.md
      - docs/vendors.md
      - docs/kubernetes.md
      - docs/migrating.md
      - docs/on-call.md
  - Reference:
      - docs/rules.md
      - docs/algorithms.md
      - docs/accounts.md
      - docs/replay.md
      - docs/gateway-reference.md
      - docs/envoy.md
      - docs/envoy-env.md
      - docs/client.md
      - docs/frameworks.md
      - docs/pacing.md
      - docs/api.md
      - docs/admin-api.md
      - docs/operations.md
      - docs/commands.md
      - docs/chart.md
      - docs/redis.md
      - docs/outages.md
      - docs/monitoring.md
      - docs/performance.md
      - docs/chaos.md
      - docs/glossary.md
      - docs/architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
