"""From the files that a user names to pages, and from a model's answers about a page to Markdown."""
