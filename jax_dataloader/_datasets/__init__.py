"""What the public datasets of folders and of robots are made of."""
