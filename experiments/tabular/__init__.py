"""Reading, typing, joining and encoding tables. Nothing here imports torch."""
