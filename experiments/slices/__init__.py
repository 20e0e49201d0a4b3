"""Slice discovery: whom a model fails, when there are no group labels. See docs/slices.md.

finding      the search: k-means candidates, selected and confirmed on disjoint people
api          `tadet.slices`, on Python arrays
loading      the rows, images and features of `tadet slices`
columns      further candidates, from the columns of its tables
label_sheet  a sample of rows for the user to label with a group
page         the HTML page that shows the images of each slice
"""
