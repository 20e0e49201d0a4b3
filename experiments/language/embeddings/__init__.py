"""Word vectors: their files, word lists, bias metrics and debiasing methods."""
