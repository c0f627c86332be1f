"""What `show` draws with. Importing it imports matplotlib."""
