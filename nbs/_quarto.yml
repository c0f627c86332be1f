project:
  type: website
  output-dir: _docs

filters: [source-links.lua]

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    toc-depth: 2
    code-overflow: wrap
    tbl-colwidths: false
    grid:
      body-width: 1000px
      margin-width: 200px

website:
  title: jax_dataloader
  search: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - index.ipynb
      - text: "---"
      - core.ipynb
      - datasets.ipynb
      - files.ipynb
      - vision.ipynb
      - records.ipynb
      - huggingface.ipynb
      - streams.ipynb
      - text: "---"
      - chains.ipynb
      - tokens.ipynb
      - mixing.ipynb
      - collate.ipynb
      - ragged.ipynb
      - random.ipynb
      - text: "---"
      - shapes.ipynb
      - workers.ipynb
      - resume.ipynb
      - long_runs.ipynb
      - privacy.ipynb
      - diagnose.ipynb
      - text: "---"
      - migrating.ipynb
      - benchmarks.md
      - section: API
        href: api.qmd
        contents: [samplers.ipynb, subsets.ipynb, windows.ipynb, padding.ipynb, text.ipynb, batch.ipynb, utils.ipynb]
      - section: Backends
        contents: [backends/jax.ipynb, backends/torch.ipynb, backends/tensorflow.ipynb]
      - stored.md
