"""Functions that `on_tensors` traces."""

import numpy as np
import pytest

import jax_dataloader as jdl


def traced(data, fn):
    return list(jdl.DataLoader(data, "tensorflow", collate_fn=jdl.on_tensors(fn)))


@pytest.mark.parametrize(("seed", "op_seed"), [(0, None), (None, 1), (None, None)])
def test_batches_of_each_shape_get_their_own_draws(seed, op_seed):
    import tensorflow as tf

    def draws():
        tf.random.set_seed(seed)
        rows = [np.zeros(width) for width in (1, 2, 3, 2)]
        try:
            found = traced(rows, lambda _: tf.random.uniform([], dtype=tf.float64, seed=op_seed))
        finally:
            tf.random.set_seed(None)
        return set(found)

    one, other = draws(), draws()
    assert len(one) == 4
    assert one.isdisjoint(other) if seed is op_seed is None else one == other


def test_a_sparse_result_is_refused():
    import tensorflow as tf

    with pytest.raises(TypeError, match="field 'x' is a SparseTensor.*to_dense"):
        traced(np.eye(2), lambda x: {"x": tf.sparse.from_dense(x)})
    dense = traced(np.eye(2), lambda x: tf.sparse.to_dense(tf.sparse.from_dense(x)))
    assert np.concatenate(dense).tolist() == [[1, 0], [0, 1]]
