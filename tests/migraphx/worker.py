"""A process that compiles and runs graphs with MIGraphX's C library, on its reference target.

It is a process of its own because the library needs another C library, and some graphs crash it.
Each request on its input is a pickled `(function, *arguments)`, and each reply `(ok, value)`.
"""

import ctypes as c
import os
import pickle
import sys
import tempfile

import numpy as np

# In the order of migraphx_shape_datatype_t in 7.1, which starts with tuples and 4-bit floats.
DTYPES = [
    None,
    None,
    *map(np.dtype, ["?", "f2", "f4", "f8", "u1", "i1", "u2", "i2", "i4", "i8", "u4", "u8"]),
]
library = c.CDLL("libmigraphx_c.so.3")
programs = []


def call(name, *arguments):
    if getattr(library, f"migraphx_{name}")(*arguments):
        raise RuntimeError(name)


def get(name, *arguments, kind=c.c_void_p):
    call(name, c.byref(result := kind()), *arguments)
    return result


def compile_graph(graph, halves):
    """`halves` converts it as the provider's fp16 option does. Returns the program's number.

    The reference target hardly rewrites a program, but a conversion runs MIGraphX's general
    optimiser. So a float program goes through a conversion of no operator.
    """
    program = get("parse_onnx_buffer", graph, c.c_size_t(len(graph)), get("onnx_options_create"))
    if halves:
        call("quantize_fp16", program)
    else:
        call("quantize_op_names_add", names := get("quantize_op_names_create"), b"none")
        call("quantize_fp16_with_op_names", program, names)
    call("program_compile", program, get("target_create", b"ref"), get("compile_options_create"))
    programs.append(program)
    return len(programs) - 1


def run(number, feeds):
    """A scalar comes back as a vector of one element, as it does from the provider."""
    arrays = {name: np.asarray(array, order="C") for name, array in feeds.items()}
    parameters = get("program_parameters_create")
    for name, array in arrays.items():
        call("program_parameters_add", parameters, name.encode(), argument_of(array))
    results = get("program_run", programs[number], parameters)
    count = get("arguments_size", results, kind=c.c_size_t).value
    return [array_of(get("arguments_get", results, c.c_size_t(index))) for index in range(count)]


def argument_of(array):
    code = DTYPES.index(array.dtype, 2)
    if array.ndim:
        lengths = (c.c_size_t * array.ndim)(*array.shape)
        shape = get("shape_create", code, lengths, c.c_size_t(array.ndim))
    else:
        shape = get("shape_create_scalar", code)
    return get("argument_create", shape, c.c_void_p(array.ctypes.data))


def array_of(argument):
    def sizes(name):
        count = c.c_size_t()
        return get(name, c.byref(count), shape, kind=c.POINTER(c.c_size_t))[: count.value]

    shape = get("argument_shape", argument)
    dtype = DTYPES[get("shape_type", shape, kind=c.c_int).value]
    length = get("shape_bytes", shape, kind=c.c_size_t).value
    data = c.string_at(get("argument_buffer", argument), length)
    strides = [stride * dtype.itemsize for stride in sizes("shape_strides")]
    return np.ndarray(sizes("shape_lengths"), dtype, data, strides=strides).copy()


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    while sys.stdin.buffer.peek(1):
        function, *arguments = pickle.load(sys.stdin.buffer)
        with tempfile.TemporaryFile() as log:  # The library only prints why it refuses a graph.
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            try:
                reply = True, {"compile": compile_graph, "run": run}[function](*arguments)
            except (RuntimeError, ValueError) as error:
                log.seek(0)
                reply = False, f"{error}: {log.read().decode(errors='replace').strip()}"
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
