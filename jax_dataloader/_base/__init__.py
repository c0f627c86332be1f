"""What every layer uses: checks, trees, columns, permutations, draws and threads."""
