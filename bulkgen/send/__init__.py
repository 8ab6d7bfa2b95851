"""Sending requests, and acting on what comes back."""
