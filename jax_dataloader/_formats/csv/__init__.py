"""CSV and TSV. pyarrow parses; the code here finds the header and the types, and explains errors."""
