"""Batches of rows of similar length, from data whose lengths aren't known ahead."""
