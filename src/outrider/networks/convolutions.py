"""Convolutions with fast forward and backward passes on a CPU, including inside `scan`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from outrider.core.errors import OutriderError
from outrider.core.pytrees import optimization_barrier
from outrider.core.types import ArrayLike
from outrider.networks.grid_inputs import ImageScaler

# (filters, kernel, stride) of each layer, from Mnih et al. (2013, 2015). "small" has a first
# kernel size of 4 instead of 8, because non-overlapping patches save over 1/3 of the time.
_LAYER_SHAPES = {
    "small": ((16, 4, 4), (32, 4, 2)),
    "nature": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
}
_SMALL_IMAGE_LAYER_SHAPES = ((16, 4, 2), (32, 4, 2))  # for images with a side below 40
_CHUNK_BYTES = 2**20  # of float32 images, so that they and their gradients fit in the CPU cache


class Conv2d(eqx.Module):
    """A strided convolution, computed with stride 1 on the output of `space_to_depth`."""

    weight: ArrayLike  # [kernel / stride, kernel / stride, stride^2 x channels, filters]
    bias: ArrayLike
    stride: int = eqx.field(static=True)

    def __init__(
        self, channels: int, filters: int, kernel: int, stride: int, rng: np.random.Generator
    ) -> None:
        shape = (kernel // stride, kernel // stride, stride**2 * channels, filters)
        self.weight = rng.standard_normal(shape, np.float32) * (2 / kernel**2 / channels) ** 0.5
        self.bias = np.zeros(filters, np.float32)
        self.stride = stride

    def space_to_depth(self, planes: Array) -> Array:
        """Move the planes and each stride x stride block of pixels into the channel axis.

        Maps [batch, planes, height, width, channels] to [batch, height / stride, width / stride,
        planes * stride^2 * channels].
        """
        batch, plane_count, height, width, _ = planes.shape
        stride = self.stride
        rows, columns = height // stride, width // stride
        blocks = planes[:, :, : rows * stride, : columns * stride].reshape(
            batch, plane_count, rows, stride, columns, -1
        )
        axis_order = (0, 2, 4, 1, 3, 5)
        if blocks.dtype != np.uint8 or blocks.shape[-1] % 4:
            return blocks.transpose(axis_order).reshape(batch, rows, columns, -1)
        # Transpose 4 bytes at a time. XLA vectorizes each stage only if the stages are not fused.
        packed = optimization_barrier(blocks.view(np.uint32))
        packed = optimization_barrier(packed.transpose(axis_order))
        return optimization_barrier(packed.view(np.uint8)).reshape(batch, rows, columns, -1)

    def __call__(self, blocks: Array) -> Array:
        convolved = _convolve(blocks, self.weight)
        return checkpoint_name(convolved, "convolved") + self.bias  # type: ignore[no-untyped-call]


class ConvTorso(eqx.Module):
    """Maps images in their storage format to [batch, output_size]. A ReLU follows each layer."""

    scaler: ImageScaler
    layers: list[Conv2d]
    output_size: int = eqx.field(static=True)

    def __init__(self, scaler: ImageScaler, rng: np.random.Generator) -> None:
        self.scaler, self.layers = scaler, []
        (height, width, channels), torso_name = scaler.shape, scaler.field.torso
        layer_shapes = (
            _SMALL_IMAGE_LAYER_SHAPES
            if torso_name == "small" and min(height, width) < 40
            else _LAYER_SHAPES[torso_name]
        )
        for filters, kernel, stride in layer_shapes:
            self.layers.append(Conv2d(channels, filters, kernel, stride, rng))
            height, width = ((side - kernel) // stride + 1 for side in (height, width))
            channels = filters
        if min(height, width) < 1:
            raise OutriderError(
                f"Images of shape {scaler.shape} are too small for torso={torso_name!r}."
            )
        self.output_size = height * width * channels

    def __call__(self, images: Array) -> Array:
        def encode(images: Array) -> Array:
            first_layer, *layers = self.layers
            blocks = first_layer.space_to_depth(self.scaler.to_planes(images))
            x = jax.nn.relu(first_layer(self.scaler.scale(blocks)))
            for layer in layers:
                x = jax.nn.relu(layer(layer.space_to_depth(x[:, None])))
            return x.reshape(len(x), -1)

        batch_size = len(images)
        max_chunk_size = max(1, _CHUNK_BYTES // (4 * int(np.prod(self.scaler.shape))))
        if batch_size <= max_chunk_size or jax.default_backend() != "cpu":
            return encode(images)
        # Encode in chunks. The backward pass recomputes the float images instead of storing them.
        chunk_size = max(n for n in range(1, max_chunk_size + 1) if batch_size % n == 0)
        checkpoint_policy = jax.checkpoint_policies.save_only_these_names("convolved")
        encode_checkpointed = jax.checkpoint(encode, prevent_cse=False, policy=checkpoint_policy)
        chunks = images.reshape(-1, chunk_size, *images.shape[1:])
        return jax.lax.map(encode_checkpointed, chunks).reshape(batch_size, -1)


def _convolve_nhwc(image: Array, weight: Array) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(image, weight, (1, 1), "VALID", dimension_numbers=layout)


def _convolve(image: Array, weight: Array) -> Array:
    return (_convolve_on_cpu if jax.default_backend() == "cpu" else _convolve_nhwc)(image, weight)


@jax.custom_vjp
def _convolve_on_cpu(image: Array, weight: Array) -> Array:
    """`_convolve_nhwc` with a custom gradient of two matrix products per kernel tap.

    Inside `scan`, XLA is fast only in the NHWC layout, and 40 times slower in the layouts of JAX's
    built-in gradient.
    """
    return _convolve_nhwc(image, weight)


def _compute_gradients(inputs: tuple[Array, Array], output_gradient: Array) -> tuple[Array, Array]:
    image, weight = inputs
    max_offset, (_, height, width, filters) = len(weight) - 1, output_gradient.shape
    flat_gradient = output_gradient.reshape(-1, filters)
    image_gradient = jnp.zeros_like(image)
    tap_gradients = []
    for i, j in np.ndindex(weight.shape[:2]):
        padding = (0, 0), (i, max_offset - i), (j, max_offset - j), (0, 0)
        image_gradient += jnp.pad(output_gradient @ weight[i, j].T, padding)
        tap_inputs = image[:, i : i + height, j : j + width].reshape(len(flat_gradient), -1)
        tap_gradients.append(tap_inputs.T @ flat_gradient)
    return image_gradient, jnp.stack(tap_gradients).reshape(weight.shape)


_convolve_on_cpu.defvjp(
    lambda image, weight: (_convolve_nhwc(image, weight), (image, weight)), _compute_gradients
)
