"""Shardings over the CPU devices of the tests."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def over_devices(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()), "data"), PartitionSpec(*spec))
