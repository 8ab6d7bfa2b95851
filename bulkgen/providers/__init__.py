"""Provider profiles, HTTP, request formats, batch protocols, error classification and prices."""
