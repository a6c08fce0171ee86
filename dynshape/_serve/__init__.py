"""The executor: it runs a plan, and knows nothing of ONNX nodes.

`executor` finds the route for a request's shapes, and `cases` the case that covers them. In each
static stage (`stage`), the request then takes five steps:

    cut       into pieces that fit the buckets
    place     each piece in a graph's arrays; with `sharing`, beside those of other requests
    choose    a graph that is loaded, or compile one, in the `pool`
    execute   copy in, run, copy out
    guards    check what the compiler could not prove, and else take a slower route
"""
