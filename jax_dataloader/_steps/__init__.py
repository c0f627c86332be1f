"""What a chain does to rows: map, filter, pack, repeat and mix."""
