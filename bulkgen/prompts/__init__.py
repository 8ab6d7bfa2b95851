"""Turns a row into a request, with templates, images and tools."""
