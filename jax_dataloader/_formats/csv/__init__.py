"""CSV and TSV. pyarrow parses and casts; the code here finds the rows, and explains errors."""
