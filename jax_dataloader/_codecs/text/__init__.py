"""Documents as inputs and targets, and their packing into rows."""
