"""The format that `save` writes: its layout, its writer and its reader."""
