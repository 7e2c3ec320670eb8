"""What `kvpeer replay` needs: a trace, a route for each request, a fleet and a plot."""
