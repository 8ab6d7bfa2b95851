"""Sends requests from Ray actors. This package is imported only when a job asks for Ray."""
