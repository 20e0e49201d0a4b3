"""An optional module for each page: own_data.py is for docs/own-data.md, readme.py for README.md.

`prepare(example)` runs before the page's first block, and `verify(example)` after its last. The
argument is an `Example`, and the working directory is the page's.
"""
