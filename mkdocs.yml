site_name: lm-dynamics
strict: true
use_directory_urls: false  # so that site/index.html also opens as a file
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
theme: {name: mkdocs, color_mode: auto, user_color_mode_toggle: true, navigation_depth: 3}
extra_css: [site.css]
hooks: [docs/site_hooks.py]
watch: [README.md]
exclude_docs: |
  /*.py
  __pycache__/

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Training: training.md
      - Text: text.md
      - Other people's checkpoints: checkpoints.md
      - Transformers: transformers.md
      - Reports: reports.md
      - Weights & Biases: wandb.md
      - GPUs and Docker: docker.md
  - Methods:
      - Probes: probes.md
      - Timescales, connectivity and ablation: timescales.md
      - Unit features and context use: function.md
      - Minimal pairs and surprisal: pairs.md
      - The papers' claims: claims.md
  - Reference:
      - Glossary: glossary.md
      - Configuration: configuration.md
      - The library: library.md
      - A training run's files: outputs.md
      - An analysis's files: analysis-outputs.md
      - Every column: tables.md
      - Performance: performance.md
      - Architecture: architecture.md
      - Changelog: CHANGELOG.md
