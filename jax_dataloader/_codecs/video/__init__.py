"""Decoding frames of videos, by PyAV."""
