import numpy as np
from PIL import Image

from guardrail import Request


def request(prompt="Who wrote Middlemarch?", images=(), **params):
    return Request.of(prompt, images=images, params={"max_tokens": 6} | params)


def picture(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(40, 60, 3), dtype="u1"))


def passes_through(module):
    """A list that gains the shape of the module's input on every pass."""
    shapes = []
    module.register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    return shapes


def assert_same_trace(one, other):
    assert one.tokens == other.tokens
    for name, array in vars(one).items():
        if name == "input_features" and array.size:  # several images may share one summary
            np.testing.assert_allclose(array.mean(0), other.input_features.mean(0), atol=2e-3)
        elif name != "tokens":
            np.testing.assert_allclose(array, getattr(other, name), atol=2e-3, err_msg=name)


def logit_gaps(trace):
    """By how much the likeliest word leads its rival at each token, as EUQ sees it."""
    logits = np.einsum("tkd,td->tk", trace.frame_weight, trace.features) + trace.frame_bias
    return logits[:, 0] - logits[:, 1]
