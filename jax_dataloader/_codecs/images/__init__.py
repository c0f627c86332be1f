"""Decoding images, and cutting and resizing them."""
