"""What every layer uses: checks, permutations, draws, tasks and threads."""
