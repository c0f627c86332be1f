"""Other libraries' streams: one file for each library, and how their passes are read."""
