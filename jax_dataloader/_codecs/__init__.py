"""From bytes to values: images, records and text."""
