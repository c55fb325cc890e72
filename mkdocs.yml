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
  - Results of the study: claims.md
  - Questions:
      - How do I train a model?: training.md
      - How do I compare architectures?: architectures.md
      - What does it learn when?: learning.md
      - How far back does it look?: memory.md
      - What does a unit do?: units.md
      - Does it predict human reading?: reading.md
      - How do I analyse someone else's model?: models.md
      - How do I follow my own training loop?: own-loop.md
      - How do I get figures for a paper?: figures.md
  - Methods:
      - Probes: probes.md
      - N-grams, words and recall: behaviour.md
      - Word-swap windows: windows.md
      - Timescales, connectivity and ablation: timescales.md
      - Heads: heads.md
      - Slow directions: directions.md
      - Unit features and context use: function.md
      - Minimal pairs and surprisal: pairs.md
      - Test suites: suites.md
      - The study's design and rules: study.md
  - Inputs and tools:
      - Text: text.md
      - Recurrent checkpoints: checkpoints.md
      - Transformers and state-space models: transformers.md
      - Training in detail: training-details.md
      - Reports: reports.md
      - Weights & Biases: wandb.md
      - GPUs and Docker: docker.md
  - Reference:
      - Glossary: glossary.md
      - Configuration: configuration.md
      - The library: library.md
      - A training run's files: outputs.md
      - An analysis's files: analysis-outputs.md
      - Every column and figure: tables.md
      - Performance: performance.md
      - Architecture: architecture.md
      - Changelog: CHANGELOG.md
