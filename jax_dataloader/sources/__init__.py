"""Reading rows from each kind of dataset."""
