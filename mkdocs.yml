# The manual's website, which `make docs` builds with Zensical.
site_name: Onward
site_description: A trainer for JAX whose runs survive being killed.
# The Makefile copies the pages here in the repository's layout, so the same links work in both places.
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
extra_css: [docs/site.css]

theme:
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: lucide/sun, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: lucide/moon, name: Switch to light mode}

# Only what a repository's Markdown viewer shows too.
markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

nav:
  - Getting started:
      - Overview: README.md
      - docs/getting-started/install.md
      - Tutorial: docs/getting-started/tutorial.md
      - docs/getting-started/your-data.md
      - Coming from Keras or Lightning: docs/getting-started/migrating.md
      - All pages: docs/README.md
  - Guides:
      - Training:
          - docs/guides/training.md
          - docs/guides/config.md
          - docs/guides/checkpoints.md
          - docs/guides/exporting.md
          - docs/guides/tuning.md
          - docs/guides/custom-loop.md
          - docs/guides/troubleshooting.md
      - Data:
          - docs/guides/data.md
          - docs/guides/files.md
          - docs/guides/tables.md
          - docs/guides/text.md
      - Models, losses and optimizers:
          - docs/guides/models.md
          - docs/guides/metrics.md
          - docs/guides/losses.md
          - docs/guides/optimizers.md
          - docs/guides/two-models.md
          - docs/guides/sparsity.md
      - Pretrained models:
          - docs/guides/fine-tuning.md
          - docs/guides/pytorch.md
          - docs/guides/lora.md
          - docs/guides/language-models.md
      - Monitoring:
          - docs/guides/logging.md
          - docs/guides/comparing.md
          - docs/guides/inspecting.md
      - Scaling up:
          - docs/guides/memory.md
          - docs/guides/devices.md
          - docs/guides/clusters.md
          - docs/guides/mirrors.md
      - Examples:
          - All examples: examples/README.md
          - examples/digits/README.md
          - examples/language_model/README.md
          - examples/handwriting/README.md
          - examples/segmentation/README.md
          - examples/self_supervised/README.md
          - examples/pruning/README.md
          - examples/gan/README.md
          - examples/text_classification/README.md
          - examples/chat/README.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/commands.md
      - docs/reference/settings.md
      - docs/reference/run-folder.md
  - Design:
      - docs/design/guarantees.md
      - docs/design/performance.md
      - docs/design/scaling.md
      - docs/design/architecture.md
      - CONTRIBUTING.md
