"""The loader itself: its options, its pipeline and the stages of a batch."""
