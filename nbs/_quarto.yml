project:
  type: website
  output-dir: _docs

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
    collapse-level: 2
    contents:
      - index.ipynb
      - core.ipynb
      - show.ipynb
      - section: Your data
        contents: [datasets.ipynb, files.ipynb, tables.ipynb, huggingface.ipynb, records.ipynb, streams.ipynb]
      - section: Your field
        contents: [vision.ipynb, tokens.ipynb, text.ipynb, audio.ipynb, video.ipynb, robots.ipynb, windows.ipynb, recipes.ipynb]
      - section: From rows to batches
        contents:
          [chains.ipynb, subsets.ipynb, mixing.ipynb, samplers.ipynb, collate.ipynb, padding.ipynb, ragged.ipynb, random.ipynb]
      - section: Training
        contents: [shapes.ipynb, keras.ipynb, workers.ipynb, resume.ipynb, long_runs.ipynb, privacy.ipynb, diagnose.ipynb]
      - section: Reference
        contents:
          - api.qmd
          - changelog.qmd
          - benchmarks.md
          - migrating.ipynb
          - batch.ipynb
          - utils.ipynb
          - backends/jax.ipynb
          - backends/torch.ipynb
          - backends/tensorflow.ipynb
          - stored.md
