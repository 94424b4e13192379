"""From a request, through any entry point, to its report."""
