"""The worker seam, with Ray actors behind it. Nothing here is imported unless a job asks for Ray."""
