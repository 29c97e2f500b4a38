"""Pictures and pages as RGB pixels."""
