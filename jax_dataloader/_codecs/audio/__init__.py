"""Decoding sound as FFmpeg does."""
