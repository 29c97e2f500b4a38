"""An adapter for each protocol: from its request to a `Question`, and from the answer to its reply."""
