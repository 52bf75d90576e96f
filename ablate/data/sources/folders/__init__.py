"""Folders of images: what a folder's layout means, and a folder for each class."""
