"""Measuring and removing bias in word vectors and in text classifiers."""
