"""How a request is served: routes, buffers and the fallback policy."""
