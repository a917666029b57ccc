"""Simulated devices for a set of images."""

import numpy as np

from dpads.data.images import Images
from dpads.data.partition import dirichlet_devices
from dpads.errors import InputError
from dpads.federated.population import Population

_DEVICES = 500


def image_devices(
    found: Images, holdout: float = 0.2, dirichlet: float | None = None, devices: int | None = None
) -> tuple[Population, Population]:
    """Each device's training images, and its held-out ones.

    A device is a writer or, with a `dirichlet` concentration, one of `devices` with skewed labels.
    """
    if dirichlet is not None:
        count = _DEVICES if devices is None else devices
        owners = dirichlet_devices(found.labels, count, dirichlet)
        order = np.argsort(owners, kind="stable")
        examples = found.images[order], found.labels[order]
        return Population(examples, np.bincount(owners, minlength=count)).split(holdout)
    if found.writers is None or devices is not None:
        cause = "The images have no writers" if devices is None else "Each writer is one device"
        raise InputError(f"{cause}. To deal them out by label skew, pass --dirichlet 0.3.")
    return Population.by_device((found.images, found.labels), found.writers).split(holdout)
