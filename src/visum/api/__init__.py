"""The public API, which `visum` exports and every front end calls."""
