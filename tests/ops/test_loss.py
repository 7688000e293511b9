import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kithara_lite.config.schema import MeshConfig
from kithara_lite.ops import loss as loss_module
from kithara_lite.ops.loss import Head
from kithara_lite.parallel.mesh import build_mesh


def random_case(vocab, rows=4, length=21, size=12):
    random = np.random.default_rng(vocab)
    hidden, table = (
        random.normal(size=shape).astype(np.float32) for shape in [(rows, length, size), (vocab, size)]
    )
    weights = (random.random((rows, length)) < np.linspace(0, 1, rows)[:, None]).astype(np.float32)
    return hidden, table, random.integers(vocab, size=(rows, length), dtype=np.int32), weights


def whole_losses(hidden, table, targets, cap):
    logits = hidden @ table.T
    return optax.softmax_cross_entropy_with_integer_labels(
        cap * jnp.tanh(logits / cap) if cap else logits, targets
    )


@pytest.mark.parametrize(
    ("sizes", "vocab", "cap", "sparse"),
    [
        ((1, 1, 1), 40, None, False),
        ((1, 1, 1), 40, 3.0, True),
        ((2, 2, 2), 40, 3.0, False),
        ((2, 2, 2), 40, None, True),
        ((1, 4, 1), 37, None, True),
        ((1, 4, 2), 38, 3.0, False),
        ((1, 4, 1), 40, 500.0, False),
        ((1, 2, 1, 4), 40, None, True),
        ((1, 2, 1, 4), 38, 3.0, False),
    ],
)
def test_chunks_give_the_whole_loss_and_its_gradients(sizes, vocab, cap, sparse, monkeypatch):
    monkeypatch.setattr(loss_module, "CHUNK_LOGITS", 2 * vocab)
    mesh = build_mesh(
        MeshConfig(**dict(zip(("data", "fsdp", "tensor", "context"), sizes, strict=False))),
        jax.devices()[: np.prod(sizes)],
    )
    head = Head(mesh, jnp.dtype("float32"), cap, trained=True, sparse=sparse)
    hidden, table, targets, weights = random_case(vocab)

    def ours(hidden, table):
        log_probs = head.log_probs(hidden, table, targets, weights)
        return 0.3 * head.cross_entropy(hidden, table, targets, weights) + jnp.sin(log_probs).sum()

    def whole(hidden, table):
        losses = whole_losses(hidden, table, targets, cap) * weights
        return 0.3 * losses.sum() + jnp.sin(-losses).sum()

    found, expected = (jax.jit(jax.value_and_grad(loss, (0, 1)))(hidden, table) for loss in (ours, whole))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), found, expected)


def test_the_full_logits_never_exist():
    positions, vocab = 8192, 256_000
    head = Head(
        build_mesh(MeshConfig(), jax.devices()[:1]), jnp.dtype("float32"), None, trained=True, sparse=False
    )
    shapes = [
        ((1, positions, 8), "float32"),
        ((vocab, 8), "float32"),
        ((1, positions), "int32"),
        ((1, positions), "float32"),
    ]
    lowered = jax.jit(jax.grad(head.cross_entropy, (0, 1))).lower(
        *(jax.ShapeDtypeStruct(*shape) for shape in shapes)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < positions * vocab * 4 / 3
