"""Support for test_how_to.py, which executes the code blocks of the manual's pages."""
