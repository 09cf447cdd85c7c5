"""Memory planning, batch metadata and weight loading, written once for every device."""
