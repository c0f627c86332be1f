"""What is done to every batch: read, collate, fill and place."""
