"""Pack documents into rows as they come."""
