project:
  output-dir: _docs

website:
  title: "jax-dataloader"
  site-url: "/"
  description: "One data loader for JAX training loops, on a JAX, PyTorch or TensorFlow backend"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
