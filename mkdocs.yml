site_name: jitkern
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, toc.integrate]
use_directory_urls: false  # so that the links work from disk
extra_css: [wide.css]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
plugins:
  - search
  - mkdocs-jupyter: {execute: true, allow_errors: false, include: ["*.ipynb"], cache: false}
markdown_extensions: [def_list, pymdownx.highlight, pymdownx.superfences, tables]
nav:
  - index.md
  - install.md
  - Using it: [jit.md, grad.md, precision.md, kernels.md, ecosystem.md, coming-from.md]
  - Operations:
      - kinds/elementwise.md
      - kinds/reductions.md
      - kinds/matmul.md
      - kinds/convolution.md
      - kinds/attention.md
      - kinds/recurrent.md
      - kinds/seq-pool.md
      - kinds/pooling.md
      - kinds/data-movement.md
      - kinds/optimizers.md
      - kinds/crf.md
  - Notebooks:
      - notebooks/1-machine-code.ipynb
      - notebooks/2-numpy-loop.ipynb
      - notebooks/3-real-model.ipynb
      - notebooks/4-own-kernel.ipynb
  - Inside: [writing-a-kernel.md, vector.md, architecture.md]
  - Reference: [performance.md, limits.md, api.md]
