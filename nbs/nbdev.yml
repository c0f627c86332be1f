project:
  output-dir: _docs

website:
  title: "jax-dataloader"
  site-url: "https://example.org/jax_dataloader"
  description: ""
  repo-branch: main
  repo-url: "https://example.org/jax_dataloader/jax_dataloader"

format-links:
  - html
  - format: commonmark
    text: Markdown
