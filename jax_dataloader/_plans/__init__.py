"""Which rows each step reads, and where a loader stands."""
