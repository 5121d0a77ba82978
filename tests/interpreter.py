"""Two amendments to Triton's interpreter."""

import functools

import numpy as np


@functools.cache
def amend_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    patch_language, create_dot, ready = (
        interpreter._patch_lang,
        interpreter.InterpreterBuilder.create_dot,
        set(),
    )

    def patch_once_a_launch(function):
        """It patches all of `tl` again at each call of a helper, which takes most of its time."""
        if function.__name__.endswith("_kernel"):
            ready.clear()
        if function.__module__ in ready:
            return None
        ready.add(function.__module__)
        return patch_language(function)

    def widened(operand):
        if operand.dtype != tl.bfloat16:
            return operand
        return interpreter.TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def dot_with_bfloat16(builder, left, right, *others):
        """It would multiply the bits as integers."""
        return create_dot(builder, widened(left), widened(right), *others)

    interpreter._patch_lang = patch_once_a_launch
    interpreter.InterpreterBuilder.create_dot = dot_with_bfloat16
